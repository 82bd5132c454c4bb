"""Checks that a model gives its cold answer: alone, cached, and in a batch."""
