"""Keeps the server's slots on disk, through its own routes for saving and restoring them."""

import asyncio
import json
import posixpath
import re
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from fixserve import ApiError, Chunk, set_note
from fixserve.gateway.api_state import ApiChange
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter import lora, slot_files
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.held_state import held_state
from fixserve_patches.llama_server.adapter.instance import BeforeLoading, Instance, chosen_instance
from fixserve_patches.llama_server.adapter.setup import drafts_with_a_state
from fixserve_patches.llama_server.adapter.slot_files import Slots
from fixserve_patches.llama_server.adapter.slot_trust import trust_by_model
from fixserve_patches.llama_server.adapter.version import OLDEST, is_numbered
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.llama_server.fixes.disk_cache.ending import LastChunks
from fixserve_patches.llama_server.fixes.disk_cache.identity import identity_of
from fixserve_patches.llama_server.fixes.disk_cache.labelling import Labeller
from fixserve_patches.llama_server.fixes.disk_cache.slot_cache import SlotCache
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.folder import Folder
from fixserve_patches.shared.disk.pauses import Pauses
from fixserve_patches.shared.disk.process import DISK

# These POST routes put nothing into a slot. Any other may, including one that is added later.
_LEAVES_SLOTS_ALONE = re.compile(
    r".*/((de)?tokenize|apply-template|(count|input)_tokens|props|lora-adapters|tools|cors-proxy"
    r"|models(/.*)?|streams/lookup|control)"
)
_OTHER_SCALES = "other LoRA scales were used"
_CANNOT_TELL_SLOTS_APART = "Writes nothing, as --no-slots hides which slot a private request took."


class _Model(NamedTuple):
    """A running model, with its `slot_cache` if it has one, whose files are for `scales`."""

    instance: Instance
    slot_cache: SlotCache | None
    scales: lora.Scales | None


class DiskCache(Layer):
    """Gives each model a `SlotCache`, and keeps private requests out of it."""

    place = Place.ATTEMPT

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._folder = Folder(child.settings.disk_cache_bytes or 0)
        self._models: dict[str | None, _Model] = {}
        self._pauses = Pauses()
        self._labeller = Labeller(self._pauses)
        self._trust = trust_by_model(child)
        self._has_seen_unknown_request = False
        backend = cast(LlamaServer, self.backend)
        private = child.supervisor.folder
        self._has_opened_slots = private is not None and not _user_saves_slots(backend)
        if private and self._has_opened_slots:
            backend.add_arguments(slot_files.FLAG, str(slot_files.closed_folder(private)))
        child.state.get(BeforeLoading).jobs.append(self._save)

    def check_passing(self, method: str, route: str) -> None:
        if method != "POST":
            return
        if self._has_opened_slots and _is_of_slots(route):
            message = f"Slots can be saved, restored and erased only with {slot_files.FLAG}."
            raise ApiError(message, status=slot_files.NOT_SUPPORTED, code="not_supported")
        if not (self.backend.computes(route) or _LEAVES_SLOTS_ALONE.fullmatch(route)):
            self._distrust_all_models()

    def keeps_changes_to(self, method: str, route: str) -> bool:
        return (method, route) == ("POST", lora.ROUTE)

    async def note_change(self, change: ApiChange) -> None:
        """Turn off the caches of other scales, since a waiting request will get the new ones."""
        for model in self._models.values():
            if model.slot_cache and model.scales != lora.scales_in(json.loads(change.data)):
                model.slot_cache.turn_off(_OTHER_SCALES)

    def last_work(self) -> Awaitable[None] | None:
        has_unsaved = any(slot_cache.has_unsaved for slot_cache in self._all())
        return self._save() if has_unsaved or self._labeller.has_work else None

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.route in DIALECTS or not _LEAVES_SLOTS_ALONE.fullmatch(request.route)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        held_state(request).forget()
        ending = LastChunks()
        with self._pauses.request():
            async with self._taking_a_slot(request, ending):
                async for chunk in call_next(request):
                    ending.add(chunk)
                    yield chunk

    @asynccontextmanager
    async def _taking_a_slot(
        self, request: GatewayRequest, ending: LastChunks
    ) -> AsyncIterator[None]:
        """Surround a request that may fill a slot, and note whether that slot may be saved."""
        instance = chosen_instance(request)
        if instance.setup.is_router and instance.name is None:  # an upload names its model inside
            self._distrust_all_models()
        slot_cache = await self._slot_cache_for(instance, request)
        body = request.body
        may_restore = body.get("cache_prompt") is not False and "id_slot" not in body
        trust = self._trust[instance.name]
        slots = Slots(self.child, instance, request.headers)
        if slot_cache and request.route in DIALECTS and _may_be_saved(request):
            async with trust.lock:
                await trust.before_trusted_request(slots)
            try:
                async with slot_cache.running(
                    request, ending, may_restore=may_restore, may_save=True
                ):
                    yield
            finally:
                if trust.has_seen_untrusted and not ending.has_succeeded:
                    trust.after_failed_request()
            return
        if slot_cache and instance.flags.switch("--slots ENDPOINT_SLOTS", "--no-slots") is False:
            set_note(self.fix_id, _CANNOT_TELL_SLOTS_APART)
        async with trust.untrusted_request(slots):
            if slot_cache and request.route in DIALECTS:
                async with slot_cache.running(
                    request, ending, may_restore=may_restore, may_save=False
                ):
                    yield
            else:
                with slot_cache.busy() if slot_cache else nullcontext():
                    yield

    def _distrust_all_models(self) -> None:
        self._has_seen_unknown_request = True
        for trust in self._trust.values():
            trust.after_unknown_request()

    def _all(self) -> list[SlotCache]:
        return [model.slot_cache for model in self._models.values() if model.slot_cache]

    async def _save(self) -> None:
        await asyncio.gather(*(slot_cache.save(is_final=True) for slot_cache in self._all()))
        await self._labeller.finish_all()

    async def _slot_cache_for(
        self, instance: Instance, request: GatewayRequest
    ) -> SlotCache | None:
        """Return the model's slot cache, if its files hold the state that this request computes."""
        if not instance.setup.context:
            return None
        adapters = await lora.listed_adapters(self.child, instance, request.headers)
        if adapters is None:
            return None
        defaults = lora.scales_in(adapters)
        model = self._models.get(instance.name)
        if model is None or model.instance is not instance:
            model = _Model(instance, self._open(instance, adapters), defaults)
            self._models[instance.name] = model
            if self._has_seen_unknown_request:
                self._trust[instance.name].after_unknown_request()
        if model.slot_cache is None:
            return None
        named = request.body.get("lora")
        used = {defaults, lora.scales_in(named)} if named else {defaults}
        # A file does not tell its scales, and older builds mix the states of different ones.
        if adapters and used != {model.scales}:
            model.slot_cache.turn_off(_OTHER_SCALES)
        return model.slot_cache if model.slot_cache.is_on else None

    def _open(self, instance: Instance, adapters: list[Body]) -> SlotCache | None:
        """Return a new slot cache, or None with a note on why this model can have none."""
        identify = partial(identity_of, instance, self.backend.program[0], adapters)
        if lora.uses_activated_lora(adapters):
            set_note(self.fix_id, "Off with an aLoRA, whose state does not follow from a prefix.")
            return None
        if not instance.flags.value(slot_files.FLAG):
            set_note(self.fix_id, f"Off for a model whose preset has no {slot_files.FLAG}.")
            return None
        if _loses_the_draft(instance, self.backend.version):
            set_note(self.fix_id, "Off, as this build aborts on a slot without its draft's state.")
            return None
        own = identify()
        if own is None:
            set_note(self.fix_id, "Off, as the model's file has changed since it was loaded.")
            return None
        about = {"server": self.fix_id.partition(".")[0], "model": instance.setup.model_path}
        cache_files = CacheFiles(self._folder, own, self.fix_id, about, DISK.allowance)
        return SlotCache(
            self.child,
            instance,
            cache_files,
            lambda: identify() == own,
            self._pauses,
            self._labeller,
        )


def _may_be_saved(request: GatewayRequest) -> bool:
    # With `n_cache_reuse`, the server shifts rows of another prompt into this one.
    reuses_chunks = bool(request.body.get("n_cache_reuse"))
    return not (request.state.is_private or reuses_chunks)


def _is_of_slots(route: str) -> bool:
    return posixpath.normpath(route).lstrip("/").startswith("slots/")


def _loses_the_draft(instance: Instance, version: str) -> bool:
    """Return whether a restored slot would lack the state of its draft model.

    The oldest build's draft catches up by itself, and released ones save its state too.
    """
    kinds = instance.flags.kinds_of_draft()
    has_state = drafts_with_a_state(instance.flags)
    is_affected = is_numbered(version) and version != str(OLDEST)
    return bool(is_affected and instance.setup.draft and (has_state or not kinds))


def _user_saves_slots(backend: LlamaServer) -> bool:
    """Return whether the user has given `--slot-save-path`, as a flag or in a preset."""
    presets = backend.flags.value("--models-preset MODELS_PRESET")
    with suppress(OSError):
        if presets and slot_files.FLAG[2:].encode() in Path(presets).read_bytes():
            return True
    return backend.flags.value(slot_files.FLAG) is not None
