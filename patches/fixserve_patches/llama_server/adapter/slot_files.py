"""Has llama-server save a slot to a file, and restore it from one."""

import os
import secrets
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fixserve.gateway.child_client import ChildClient
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body, objects_in
from fixserve.protocol.sse import json_object
from fixserve_patches.llama_server.adapter.instance import Instance
from fixserve_patches.llama_server.adapter.journal import note_part
from fixserve_patches.llama_server.adapter.prompts import ONLY_READ

FLAG = "--slot-save-path"
NOT_SUPPORTED = 501
_HEAD = struct.Struct("=III")
# Later builds open the tokens with this, a version and their number, and add the images after.
_MARK = -1
_CLOSED = 0o500
_OPEN = 0o700


def closed_folder(private: Path) -> Path:
    """Make the folder for `--slot-save-path`, in which nothing can be written.

    A router's models listen on ports, where no other user may make them write.
    """
    folder = private / "slots"
    folder.mkdir(_CLOSED, exist_ok=True)
    return folder


def tokens_in(path: Path) -> list[int]:
    """Return the tokens of a file that the server has just written. Those of images are -1."""
    with path.open("rb") as file:
        head = file.read(_HEAD.size)
        count = _HEAD.unpack(head)[2] if len(head) == _HEAD.size else 0
        data = file.read(4 * count)
    if len(data) < 4 * count:
        raise OSError("the server has written only a part of it")
    words = memoryview(data).cast("i").tolist()
    return words[3 : 3 + words[2]] if words[:1] == [_MARK] else words


class Slot(NamedTuple):
    """A slot as the server lists it. `task` numbers its latest task, and is -1 if it had none."""

    id: int
    task: int
    is_busy: bool


class Slots:
    """The slots of one instance, asked with a client's `headers`. Nothing here loads a model."""

    def __init__(self, child: ChildClient, instance: Instance, headers: Headers) -> None:
        self._child = child
        self._headers = headers
        self.instance = instance

    async def listed(self) -> list[Slot] | None:
        """Return all slots, or None if the server has ended or runs with --no-slots."""
        if self.instance.process.ended.done():
            return None
        listed = await self.instance.look(self._child, "/slots", self._headers)
        if listed is None or self.instance.process.ended.done():
            return None
        return [
            Slot(slot["id"], slot.get("id_task", -1), bool(slot.get("is_processing")))
            for slot in objects_in(listed)
        ]

    async def read(self, tokens: list[int], *, cached: bool) -> int | None:
        """Have these tokens prefilled, and return the slot that the server has chosen for them."""
        body = {**ONLY_READ, "prompt": tokens, "cache_prompt": cached}
        body["response_fields"] = ["id_slot", "timings"]
        _, answer = await self._post("/completion?", body)
        note_part(answer)
        return answer.get("id_slot")

    async def act(self, action: str, slot: int, file: Path) -> int:
        """Save or restore a slot, and return the status. That is 0 if the server has died."""
        with self._symlink_to(file) as name:
            status, _ = await self._post(f"/slots/{slot}?action={action}&", {"filename": name})
        return status

    async def _post(self, route: str, body: Body) -> tuple[int, Body]:
        if self.instance.process.ended.done():
            return 0, {}
        named = {**body, "model": self.instance.name} if self.instance.name else body
        status, answer = await self._child.probe(f"{route}autoload=false", self._headers, named)
        return status, json_object(answer)

    @contextmanager
    def _symlink_to(self, file: Path) -> Iterator[str]:
        """Yield a name for a file in the server's one folder, which may be the user's own."""
        symlink = Path(self.instance.flags.value(FLAG) or "", f"fixserve-{secrets.token_hex(16)}")
        with self._opened(symlink.parent):
            symlink.symlink_to(file)
        try:
            yield symlink.name
        finally:
            with self._opened(symlink.parent):
                symlink.unlink()

    @contextmanager
    def _opened(self, folder: Path) -> Iterator[None]:
        """Make the folder writable for a moment, if it is the gateway's own."""
        is_own = folder.parent == self.instance.process.folder
        if is_own:
            folder.mkdir(_CLOSED, exist_ok=True)  # macOS sweeps an empty folder
            os.chmod(folder, _OPEN)
        try:
            yield
        finally:
            if is_own:
                os.chmod(folder, _CLOSED)
