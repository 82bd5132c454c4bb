"""A module for each fix."""
