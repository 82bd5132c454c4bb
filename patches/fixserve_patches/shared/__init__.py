"""Logic that any process may use, free of any one server."""
