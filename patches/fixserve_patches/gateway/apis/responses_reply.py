"""Writes a reply of OpenAI's responses."""

from collections.abc import Iterable, Iterator
from typing import Any

from fixserve.protocol.events import Reasoning, Text, ToolCall, Usage
from fixserve.protocol.paths import Body
from fixserve_patches.gateway.apis.responses_finishing import Finisher
from fixserve_patches.gateway.apis.writer import Writer, new_id

_PART_OF = {"message": "output_text", "reasoning": "reasoning_text"}


class OutputWriter(Writer):
    """Writes what is particular to a reply. Its first items get the `names` that are given."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = iter(names)
        self._response: dict[str, Any] = {"id": new_id("resp"), "status": "in_progress"}
        self._output: list[Body] = []
        self._open: dict[str, Any] = {}
        self._pieces: list[str] = []

    def start(self) -> Iterator[Body]:
        for kind in ("created", "in_progress"):
            yield from self._event(kind, response=self._response)

    def write(self, piece: Text | Reasoning | ToolCall) -> Iterator[Body]:
        if isinstance(piece, ToolCall):
            call = {"id": new_id("fc"), "call_id": new_id("call"), "name": piece.name}
            yield from self._begin({"type": "function_call", **call, "arguments": ""})
            self._pieces.append(piece.arguments)
            yield from self._event("function_call_arguments.delta", delta=piece.arguments)
            return
        kind, prefix = ("message", "msg") if isinstance(piece, Text) else ("reasoning", "rs")
        if self._open.get("type") != kind:
            yield from self._begin({"type": kind, "id": new_id(prefix), "content": []})
            yield from self._event("content_part.added", part={"type": _PART_OF[kind], "text": ""})
        self._pieces.append(piece.text)
        yield from self._event(f"{_PART_OF[kind]}.delta", delta=piece.text)

    def end(self, reason: str, stop: str | None, usage: Usage) -> Iterator[Body]:
        is_cut = reason == "length"
        is_whole = not is_cut or self._open.get("type") == "function_call"
        yield from self._close("completed" if is_whole else "incomplete")
        counts: dict[str, Any] = {"input_tokens": usage.prompt, "output_tokens": usage.generated}
        counts["input_tokens_details"] = {"cached_tokens": usage.cached}
        status = "incomplete" if is_cut else "completed"
        self._response["incomplete_details"] = None
        self._response |= {"status": status, "output": self._output, "usage": counts}
        yield from self._event(status, response=self._response)

    def whole(self) -> Body:
        return self._response

    def _event(self, kind: str, **fields: object) -> Iterator[Body]:
        item = {"item_id": self._open["id"]} if self._open and "item" not in fields else {}
        yield {"type": f"response.{kind}", **item, **fields}

    def _begin(self, item: Body) -> Iterator[Body]:
        yield from self._close("completed")
        self._open = {**item, "id": next(self._names, item["id"]), "status": "in_progress"}
        yield from self._event("output_item.added", item=self._open)

    def _close(self, status: str) -> Iterator[Body]:
        if not (kind := self._open.get("type")):
            return
        text, self._pieces = "".join(self._pieces), []
        if kind == "function_call":
            whole: Body = {"arguments": text}
            yield from self._event("function_call_arguments.done", name=self._open["name"], **whole)
        else:
            whole = {"content": [part := {"type": _PART_OF[kind], "text": text}]}
            yield from self._event(f"{_PART_OF[kind]}.done", text=text)
            yield from self._event("content_part.done", part=part)
        self._output.append({**self._open, **whole, "status": status})
        yield from self._event("output_item.done", item=self._output[-1])
        self._open = {}


class ResponseWriter(OutputWriter):
    """The finisher adds all that follows from the rest, and the request's name for the model.

    One that `names_servers_model` gives the server's name for it instead.
    """

    def __init__(self, finisher: Finisher, *, names_servers_model: bool = False) -> None:
        super().__init__()
        self._finisher = finisher
        self._names_servers_model = names_servers_model

    def note_model(self, name: str) -> None:
        if self._names_servers_model:
            self._response["model"] = name

    def still_working(self) -> Iterator[Body]:
        return self._finisher.still_working()

    def whole(self) -> Body:
        return self._finisher.latest

    def _event(self, kind: str, **fields: object) -> Iterator[Body]:
        return self._finisher.events(*super()._event(kind, **fields))
