"""The status of a server: one snapshot, shown as JSON and as Prometheus text."""
