"""Works out the most that one of llama-server's checkpoints can take, from a model and flags."""

import math
from collections.abc import Mapping
from dataclasses import replace

from fixserve_patches.llama_server.adapter import setup
from fixserve_patches.llama_server.adapter.flags import Flags
from fixserve_patches.llama_server.adapter.model_paths import draft_files
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.shared.gguf.model_state import VALUE_BYTES, Cache

_TYPES = ("-ctk --cache-type-k CACHE_TYPE_K", "-ctv --cache-type-v CACHE_TYPE_V")
_DRAFT_TYPES = (
    "-ctkd --cache-type-k-draft --spec-draft-type-k CACHE_TYPE_K_DRAFT SPEC_DRAFT_CACHE_TYPE_K",
    "-ctvd --cache-type-v-draft --spec-draft-type-v CACHE_TYPE_V_DRAFT SPEC_DRAFT_CACHE_TYPE_V",
)
_CONTEXT_PADDING = 256


def slots_in(flags: Flags) -> int:
    """Return the number of slots that a server with these flags has."""
    slots = flags.number("-np --parallel N_PARALLEL", -1)
    return slots if slots > 0 else setup.OWN_SLOTS


def cache_of(flags: Flags, version: str) -> Cache:
    """Return how a server with these flags keeps its model's rows."""
    slots = slots_in(flags)
    return Cache(
        value_bytes=_value_bytes(flags, _TYPES),
        micro_batch=setup.micro_batch_of(flags),
        spare_rows=is_numbered(version),
        sequences=slots if setup.shares_rows(flags, slots) else 1,
        full=bool(flags.switch("--swa-full SWA_FULL")),
    )


def checkpoint_bytes(path: str, flags: Flags, variables: Mapping[str, str], version: str) -> int:
    """Return a checkpoint's size at the end of a slot's context, or 0 if the model takes none."""
    model = setup.model_state(path, flags)
    if not setup.takes_checkpoints(model, flags):
        return 0
    slots = slots_in(flags)
    sequences = slots if setup.shares_rows(flags, slots) else 1
    context = flags.number("-c --ctx-size CTX_SIZE", 0) * sequences // slots
    padded = math.ceil(context / _CONTEXT_PADDING) * _CONTEXT_PADDING
    tokens = padded or model.trained_context
    is_older = is_numbered(version)
    cache = cache_of(flags, version)
    draft_cache = replace(cache, value_bytes=_value_bytes(flags, _DRAFT_TYPES))
    drafts = [0]
    for file in draft_files(flags, variables):
        draft = setup.model_state(str(file), flags)
        size = draft.checkpoint_bytes(draft_cache, tokens)
        # Older builds save a plain KV cache whole.
        drafts.append(draft.whole_bytes(draft_cache, tokens) if is_older and not size else size)
    if is_older and "draft-mtp" in flags.kinds_of_draft():
        # Builds differ in whose types that cache has.
        drafts += (model.mtp_bytes(each, tokens) for each in (cache, draft_cache))
    return model.checkpoint_bytes(cache, tokens) + max(drafts)


def _value_bytes(flags: Flags, names: tuple[str, str]) -> tuple[float, float]:
    """Return the bytes of one number in the keys, and in the values, of a KV cache."""
    key, value = (VALUE_BYTES.get(flags.value(name) or "f16", VALUE_BYTES["f32"]) for name in names)
    return key, value
