"""Times a short agent-like session on the user's model, bare and under the launch command."""
