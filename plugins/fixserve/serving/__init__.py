"""The pipeline of request and reply hooks, and its adapters for Python web servers."""
