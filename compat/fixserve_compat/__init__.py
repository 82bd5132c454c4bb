"""The proof: real upstream environments, cases, the matrix and benchmarks."""
