"""Installs real upstream releases, each in an environment of its own."""
