"""The parts of the plugin for one server."""
