"""Benchmarks. Each measures patched beside unpatched, taking turns, in one run."""
