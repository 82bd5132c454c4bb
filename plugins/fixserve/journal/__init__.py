"""The journal of requests, and the status of a server as JSON, Prometheus text and a page."""
