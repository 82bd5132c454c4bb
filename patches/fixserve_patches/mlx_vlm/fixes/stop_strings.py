"""The stop strings of a chat completion are silently ignored.

Ends that request before the first of them, however many tokens it takes.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve_patches.mlx_vlm.adapter import generation, server
from fixserve_patches.shared.messages_extras import stop_teller
from fixserve_patches.shared.stop_strings import StopStringBuffer

FIX = ModuleFix(__name__, serving=True)


def _cutter_for_request() -> StopStringBuffer | None:
    """Return a cutter for the current request's stop strings, or None if it has none."""
    exchange = current_exchange()
    given = exchange.request.body.get("stop") if exchange else None
    listed = given if isinstance(given, list) else [given]
    stops = [stop for stop in listed if stop and isinstance(stop, str)]
    if not stops:
        return None
    cutter = StopStringBuffer(stops)
    if teller := stop_teller(exchange):
        teller.last_text = lambda: cutter.found or ""
    return cutter


@FIX.after(server.submitting)
def _cut_reply(result: tuple[object, Any], /) -> object:
    cutter = _cutter_for_request()
    if cutter is None:
        return None
    context, items = result

    def advance() -> object:
        if cutter.stopped:
            raise StopIteration
        item = next(items)
        item = replace(item, text=cutter.take(item.text, last=bool(item.finish_reason)))
        if cutter.stopped:
            item.finish_reason = "stop"
            items.close()
        return item

    return context, server.ReplyItems(items, advance)


@FIX.around(generation.streaming)
def _cut_reply_without_batch(proceed: Proceed[Any], /) -> Iterator[object]:
    cutter = _cutter_for_request()
    if cutter is None:
        yield from proceed()
        return
    for result in proceed():
        yield replace(result, text=cutter.take(result.text))
        if cutter.stopped:
            return
    if cutter.held:
        yield replace(result, text=cutter.held)
