"""The cases of apps that users install themselves: `fixserve compat --python ENV`."""
