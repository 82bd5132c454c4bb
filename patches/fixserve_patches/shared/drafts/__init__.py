"""Drafts tokens from the prompt, and decides when that is worth a larger pass of the model."""
