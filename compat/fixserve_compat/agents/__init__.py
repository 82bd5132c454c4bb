"""Coding agents and their APIs, on a model that says what a script tells it to."""
