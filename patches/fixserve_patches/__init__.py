"""The fixes that come with fixserve."""
