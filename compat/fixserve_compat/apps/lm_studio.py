"""The cases for LM Studio's engine, through the functions that the app calls."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.apps import inside_lm_studio as inside
from fixserve_compat.mlx_lm.inside import metal
from fixserve_compat.mlx_lm.models import TINY_KINDS, tiny_model
from fixserve_compat.mlx_vlm.serving import tiny_gemma

_BATCHED = 4
_ONE_AT_A_TIME = 1


def _recovers(seen: Any, label: str) -> Iterator[Check]:
    """Check what a scene has seen. A text in its place says why its process ended."""
    if isinstance(seen, str):
        yield Check(f"{label}: the engine lives", False, seen)
        return
    if "bad" in seen:
        is_error = isinstance(seen["bad"], str) and seen["bad"] != "no answer"
        yield Check(f"{label}: the request gets an error", is_error, str(seen["bad"]))
    right = seen["right"]
    if "neighbours" in seen:
        *neighbours, right = right
        yield Check.equal(f"{label}: its neighbours finish", seen["neighbours"], neighbours)
    yield Check.equal(f"{label}: the next request is right", seen["next"], right)


def _in_a_batch(lab: Lab, fault: str) -> Evidence:
    return _recovers(lab.attempt(inside.one_bad_request, tiny_model(lab, "dense"), fault), fault)


def exception_in_a_batch(lab: Lab) -> Evidence:
    """A layer raises for one of three requests."""
    return _in_a_batch(lab, "exception")


def out_of_memory_in_a_batch(lab: Lab) -> Evidence:
    """An allocation fails for one of three requests."""
    return _in_a_batch(lab, "memory")


def corrupt_token_in_a_batch(lab: Lab) -> Evidence:
    """One of three requests samples the token 0xC1200000."""
    return _in_a_batch(lab, "token")


def nan_in_a_batch(lab: Lab) -> Evidence:
    """One of three requests gets logits that are not numbers."""
    return _in_a_batch(lab, "nan")


def damaged_cache(lab: Lab) -> Evidence:
    """A turn leaves a cache with fewer rows than its offset."""
    alone = lab.without("mlx-lm.cache-merge-guard")
    seen = lab.attempt(inside.after_a_damaged_cache, tiny_model(lab, "dense"), variables=alone)
    return _recovers(seen, "rows")


def failed_turn(lab: Lab) -> Evidence:
    """With one request at a time, a turn raises between two layers, or gets NaN."""
    for kind, fault in (("dense", "nan"), ("hybrid", "exception"), ("dense", "memory")):
        seen = lab.attempt(inside.after_a_failed_turn, tiny_model(lab, kind), fault)
        yield from _recovers(seen, f"{kind}, {fault}")


def _when_metal_fails(lab: Lab, slots: int, models: list[str]) -> Evidence:
    for model, error in zip(models, cycle((metal.WATCHDOG, metal.NO_MEMORY)), strict=False):
        seen = lab.attempt(inside.when_metal_fails, model, slots, error)
        label = Path(model).name
        yield from _recovers(seen, label)
        # The engine's own generator goes on from a multiple of 256 tokens.
        is_kept = isinstance(seen, dict) and seen["failures"] == 1 and seen["computed"] < 760
        yield Check(f"{label}: one step fails, and nothing is read twice", is_kept, str(seen))


def metal_fails_in_a_batch(lab: Lab) -> Evidence:
    """Simulated: a long turn meets the watchdog or finds no memory, on both batched kits."""
    models = [tiny_model(lab, kind) for kind in TINY_KINDS]
    return _when_metal_fails(lab, _BATCHED, [*models, tiny_gemma(lab)])


def metal_fails_in_a_turn(lab: Lab) -> Evidence:
    """Simulated: a long turn meets the watchdog or finds no memory, on the sequential kit."""
    return _when_metal_fails(lab, _ONE_AT_A_TIME, [tiny_model(lab, kind) for kind in TINY_KINDS])


def metal_fails_in_a_reply(lab: Lab) -> Evidence:
    """Simulated: a sampled reply meets the watchdog or finds no memory, on the sequential kit."""
    for kind, error in (("dense", metal.WATCHDOG), ("hybrid", metal.NO_MEMORY)):
        seen = lab.attempt(inside.when_metal_fails_in_a_reply, tiny_model(lab, kind), error)
        yield from _recovers(seen, kind)
        # The engine stores a checkpoint 11 tokens before the end of the prompt's 300.
        is_kept = isinstance(seen, dict) and seen["failures"] == 2 and seen["computed"] < 400
        yield Check(f"{kind}: two steps fail, and the prompt is read once", is_kept, str(seen))


def eight_turns(lab: Lab) -> Evidence:
    """Two chats under one system prompt, whose replies come back in other tokens or the same."""
    for slots in (_ONE_AT_A_TIME, _BATCHED):
        for kind in TINY_KINDS:
            scene = (inside.conversations, tiny_model(lab, kind), slots, 2, kind != "hybrid")
            seen = lab.call(*scene)
            label = f"{kind}, {slots} at a time"
            copies = seen["copies"]
            yield Check(f"{label}: at most two copies of each", copies <= 2, str(copies))
            if lab.patched:
                bare = lab.unpatched_call(*scene)
                yield Check.equal(f"{label}: the same replies", seen["replies"], bare["replies"])
                pairs = list(zip(seen["computed"], bare["computed"], strict=True))
                is_as_good = all(ours <= theirs for ours, theirs in pairs)
                yield Check(f"{label}: no more is computed", is_as_good, str(pairs))


def byte_limit(lab: Lab) -> Evidence:
    """Four chats, with room for two."""
    scene = (inside.conversations, tiny_model(lab, "dense"), _ONE_AT_A_TIME, 4, True)
    seen = lab.call(*scene, variables={"FIXSERVE_CHECKPOINT_BYTES": "2.5MB"})
    yield Check("the cache holds no more than that", seen["copies"] <= 0.5, str(seen["copies"]))


CASES = [
    Case("lm-studio.graceful-decode", exception_in_a_batch, injected=True),
    Case("lm-studio.graceful-decode", out_of_memory_in_a_batch, injected=True),
    Case("lm-studio.graceful-decode", corrupt_token_in_a_batch, injected=True),
    Case("lm-studio.graceful-decode", nan_in_a_batch, injected=True),
    Case("lm-studio.graceful-decode", damaged_cache, injected=True),
    Case("lm-studio.graceful-decode", metal_fails_in_a_batch, injected=True),
    Case("lm-studio.live-cache", metal_fails_in_a_turn, injected=True),
    Case("lm-studio.live-cache", metal_fails_in_a_reply, injected=True),
    Case("lm-studio.live-cache", failed_turn, injected=True),
    Case("lm-studio.prompt-cache", eight_turns),
    Case("lm-studio.prompt-cache", byte_limit),
]
