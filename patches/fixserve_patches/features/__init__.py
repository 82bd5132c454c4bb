"""What several servers share, each written once."""
