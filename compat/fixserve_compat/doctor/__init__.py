"""Examines a running server over HTTP alone, whatever its model."""
