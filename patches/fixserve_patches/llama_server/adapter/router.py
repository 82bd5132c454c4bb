"""The models of a server in router mode."""

from fixserve.protocol.paths import Body, at, objects_in


def own_model(listing: Body) -> str | None:
    """The one that stands for the server: the first that is loaded, or the only one."""
    entries = objects_in(listing.get("data"))
    loaded = [entry for entry in entries if is_loaded(entry)]
    return next((str(entry.get("id")) for entry in loaded or entries[: len(entries) == 1]), None)


def is_loaded(entry: Body) -> bool:
    return at(entry, ("status", "value")) in (None, "loaded", "loading", "sleeping")
