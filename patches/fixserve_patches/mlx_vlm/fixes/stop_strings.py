"""The server honours a request's `stop`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import wrapt

from fixserve import Fix
from fixserve.serving.pipeline import current_exchange
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_vlm.adapter.generation import streaming
from fixserve_patches.mlx_vlm.adapter.server import submitting

ID = "mlx-vlm.stop-strings"


class _Cutter:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def take(self, text: str, *, last: bool = False) -> str:
        text = self.held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self.held = True, ""
            return text[: min(found)]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        end = len(text) if last else next(starts, len(text))
        self.held = text[end:]
        return text[:end]


def _cutter() -> _Cutter | None:
    exchange = current_exchange()
    stops = exchange.request.body.get("stop") if exchange else None
    listed = stops if isinstance(stops, list) else [stops]
    wanted = [stop for stop in listed if stop and isinstance(stop, str)]
    return _Cutter(wanted) if wanted else None


class _Cut(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, tokens: Any, cutter: _Cutter) -> None:
        super().__init__(tokens)
        self._self_cutter = cutter

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        if self._self_cutter.stopped:
            raise StopIteration
        item = next(self.__wrapped__)
        item = replace(item, text=self._self_cutter.take(item.text, last=bool(item.finish_reason)))
        if self._self_cutter.stopped:
            item.finish_reason = "stop"
            self.__wrapped__.close()
        return item


def _submit(wrapped: Wrapped[Any], _: object, /, *args: object, **kwargs: object) -> object:
    context, tokens = wrapped(*args, **kwargs)
    return context, _Cut(tokens, cutter) if (cutter := _cutter()) else tokens


def _stream_generate(
    wrapped: Wrapped[Any], _: None, /, *args: object, **kwargs: object
) -> Iterator[object]:
    if (cutter := _cutter()) is None:
        yield from wrapped(*args, **kwargs)
        return
    for result in wrapped(*args, **kwargs):
        yield replace(result, text=cutter.take(result.text))
        if cutter.stopped:
            return
    if cutter.held:
        yield replace(result, text=cutter.held)


FIX = Fix(
    id=ID,
    symptom="The stop strings of a chat completion are silently ignored.",
    remedy="Ends that request before the first of them, however many tokens it takes.",
    serving=True,
    wraps=(submitting(_submit), streaming(_stream_generate)),
)
