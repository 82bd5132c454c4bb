"""The cases for the disk cache, the memory budget and abandoned requests, on all servers."""
