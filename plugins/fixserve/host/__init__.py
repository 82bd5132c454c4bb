"""The plugin host: it loads plugins, chooses their fixes and puts them on."""
