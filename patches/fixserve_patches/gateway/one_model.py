"""Answers a GET of one model from the server's list of them."""

import re

from fixserve import ApiError
from fixserve.host.settings import Settings
from fixserve.protocol.paths import Body, objects_in

ROUTE = re.compile(r"/v1/models/(?P<id>.+)")


def entry_for(name: str, listing: Body, settings: Settings) -> Body:
    """Return the entry of the model that a name stands for."""
    entries = objects_in(listing.get("data"))
    for entry in entries:
        if name == entry.get("id") or name in (entry.get("aliases") or ()):
            return entry
    if entries and settings.names_own_model(name):
        return entries[0]
    message = "There is no model with this id. GET /v1/models lists them."
    raise ApiError(message, status=404, param="model", code="model_not_found")
