"""Brings a chat's history into a form that the model's template renders whole."""
