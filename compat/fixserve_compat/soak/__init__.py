"""Long, seeded traffic at a server that the soak starts itself."""
