"""The only code that touches the app's private names."""
