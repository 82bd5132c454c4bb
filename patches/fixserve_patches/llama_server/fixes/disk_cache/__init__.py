"""Keeps the server's slots on disk, through its own routes for saving and restoring them."""

import asyncio
import posixpath
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

from fixserve import ApiError, set_note
from fixserve.gateway.backend import Call, ChildClient, Layer, Relay, Sink
from fixserve_patches.features.disk.folder import Folder
from fixserve_patches.features.disk.shelf import Shelf
from fixserve_patches.llama_server.adapter import slot_files
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import Instance, instance_of, on_loading
from fixserve_patches.llama_server.adapter.setup import DRAFT_MODEL
from fixserve_patches.llama_server.adapter.version import OLDEST, is_numbered
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.llama_server.fixes.disk_cache.identity import identity_of
from fixserve_patches.llama_server.fixes.disk_cache.keeper import SlotKeeper

_ADAPTERS = "--lora(-scaled)?"


class DiskCache(Layer):
    per_attempt = True

    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        self._folder = Folder(link.settings.disk_cache_bytes or 0)
        self._keepers: dict[str | None, tuple[Instance, SlotKeeper | None, object]] = {}
        backend, private = cast(LlamaServer, self.backend), link.supervisor.folder
        self._has_opened_slots = private is not None and not _user_saves_slots(backend)
        if private and self._has_opened_slots:
            backend.add_arguments(slot_files.FLAG, str(slot_files.closed_folder(private)))
        on_loading(link).append(self._save)

    def check_passing(self, method: str, route: str) -> None:
        if self._has_opened_slots and method == "POST" and _is_of_slots(route):
            message = f"Slots can be saved, restored and erased only with {slot_files.FLAG}."
            raise ApiError(message, status=slot_files.NOT_SUPPORTED, code="not_supported")

    def last_work(self) -> Awaitable[None] | None:
        return self._save() if any(keeper.has_unsaved for keeper in self._all()) else None

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        instance = await instance_of(self.link, call) if call.route in DIALECTS else None
        keeper = await self._keeper_of(instance, call) if instance else None
        caches = call.body.get("cache_prompt") is not False and "id_slot" not in call.body
        if keeper:
            await keeper.relay(call, sink, onward, may_restore=caches)
        else:
            await onward(call, sink)

    def _all(self) -> list[SlotKeeper]:
        return [keeper for _, keeper, _ in self._keepers.values() if keeper]

    async def _save(self) -> None:
        await asyncio.gather(*(keeper.save(in_any_case=True) for keeper in self._all()))

    async def _keeper_of(self, instance: Instance, call: Call) -> SlotKeeper | None:
        if not instance.setup.context:
            return None
        adapters = None
        if instance.flags.matches(_ADAPTERS):
            adapters = await instance.look(self.link, "/lora-adapters", call.headers)
        if self._keepers.get(instance.name, (None,))[0] is not instance:
            self._keepers[instance.name] = instance, self._open(instance, adapters), adapters
        _, keeper, first = self._keepers[instance.name]
        # A file does not tell the scales that its slot was read with.
        if keeper and (adapters != first or (adapters and call.body.get("lora") is not None)):
            keeper.turn_off()
        return keeper

    def _open(self, instance: Instance, adapters: object) -> SlotKeeper | None:
        identify = partial(identity_of, instance, self.backend.program[0], adapters)
        if not instance.flags.value(slot_files.FLAG):
            set_note(self.fix_id, f"Off for a model whose preset has no {slot_files.FLAG}.")
            return None
        if _loses_the_draft(instance, self.backend.version):
            set_note(self.fix_id, "Off, as this build aborts on a slot without its draft's state.")
            return None
        if (own := identify()) is None:
            set_note(self.fix_id, "Off, as the model's file has changed since it was loaded.")
            return None
        about = {"server": self.fix_id.partition(".")[0], "model": instance.setup.model_path}
        shelf = Shelf(self._folder, own, self.fix_id, about)
        return SlotKeeper(self.link, instance, shelf, lambda: identify() == own)


def _is_of_slots(route: str) -> bool:
    return posixpath.normpath(route).lstrip("/").startswith("slots/")


def _loses_the_draft(instance: Instance, version: str) -> bool:
    """The oldest build's draft catches up by itself, and released ones save its state too."""
    kinds = instance.flags.kinds_of_draft()
    has_state = instance.flags.value(DRAFT_MODEL) or not all("ngram" in kind for kind in kinds)
    is_affected = is_numbered(version) and version != str(OLDEST)
    return bool(is_affected and instance.setup.draft and (has_state or not kinds))


def _user_saves_slots(backend: LlamaServer) -> bool:
    presets = backend.flags.value("--models-preset MODELS_PRESET")
    with suppress(OSError):
        if presets and slot_files.FLAG[2:].encode() in Path(presets).read_bytes():
            return True
    return backend.flags.value(slot_files.FLAG) is not None
