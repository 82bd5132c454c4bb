"""Benchmarks. Each measures patched beside unpatched, taking turns, in one run.

Where times are compared, both servers are started by their commands, with `fresh=True`. A bare
server would otherwise be a fork of the harness's worker, whose allocator is tuned.
"""
