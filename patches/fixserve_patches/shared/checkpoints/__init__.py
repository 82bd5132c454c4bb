"""Decides where checkpoints go and which are kept.

It knows no server, so states are opaque here.
"""
