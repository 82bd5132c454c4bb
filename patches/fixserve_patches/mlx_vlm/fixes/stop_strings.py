"""The stop strings of a chat completion are silently ignored.

Ends that request before the first of them, however many tokens it takes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve_patches.mlx_vlm.adapter import generation, server
from fixserve_patches.shared.stop_strings import Cutter

FIX = ModuleFix(__name__, serving=True)


class _Cutter(Cutter):
    def next_of(self, items: Any) -> object:
        if self.stopped:
            raise StopIteration
        item = next(items)
        item = replace(item, text=self.take(item.text, last=bool(item.finish_reason)))
        if self.stopped:
            item.finish_reason = "stop"
            items.close()
        return item


def _cutter() -> _Cutter | None:
    exchange = current_exchange()
    stops = exchange.request.body.get("stop") if exchange else None
    listed = stops if isinstance(stops, list) else [stops]
    wanted = [stop for stop in listed if stop and isinstance(stop, str)]
    return _Cutter(wanted) if wanted else None


@FIX.after(server.submitting)
def _submit(result: tuple[object, object], /) -> object:
    (context, items), cutter = result, _cutter()
    return cutter and (context, server.ReplyItems(items, partial(cutter.next_of, items)))


@FIX.around(generation.streaming)
def _stream_generate(proceed: Proceed[Any], /) -> Iterator[object]:
    if (cutter := _cutter()) is None:
        yield from proceed()
        return
    for result in proceed():
        yield replace(result, text=cutter.take(result.text))
        if cutter.stopped:
            return
    if cutter.held:
        yield replace(result, text=cutter.held)
