"""The tier of prompt caches on disk, which all servers share."""
