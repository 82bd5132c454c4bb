"""Cases in which a prompt cache crashes the server or changes the answer."""

from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.inside import cache_rows
from fixserve_compat.mlx_lm.inside.driver import (
    Host,
    alone,
    load,
    new_store,
    prefilled,
    some_tokens,
)
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_lm.serving import PATHS, reply_when_cold, serve
from fixserve_compat.workloads.requests import (
    ONLY_WORDS,
    continued,
    matches_alone,
    same_answer,
    words,
)


def _exact_hit(lab: Lab, kind: str) -> Evidence:
    with serve(lab, kind=kind) as server:
        prompt = continued(words(9), server.complete(words(9), max_tokens=3, **ONLY_WORDS))
        replies = {
            path: server.complete(prompt, max_tokens=4, **ONLY_WORDS, **extra)
            for path, extra in PATHS.items()
        }
    cold = reply_when_cold(lab, kind, prompt)
    for path, reply in replies.items():
        yield same_answer(f"the {path} path answers as when cold", reply, cold)


def exact_hit(lab: Lab) -> Evidence:
    """The prompt is exactly an earlier prompt plus its output."""
    return _exact_hit(lab, "dense")


def exact_hit_on_a_hybrid_model(lab: Lab) -> Evidence:
    """The prompt is exactly an earlier one plus its output, in a cache that cannot be trimmed."""
    return _exact_hit(lab, "hybrid")


def next_turn_with_a_draft_model(lab: Lab) -> Evidence:
    """Each of several turns is the last one's prompt and output plus two words."""
    prompt = words(9)
    with serve(lab, "--draft-model", tiny_model(lab, "draft")) as server:
        for turn in range(4):
            reply = server.complete(prompt, max_tokens=turn + 1, **ONLY_WORDS)
            prompt = f"{continued(prompt, reply)} {words(2, turn)}"
        reply = server.complete(prompt, max_tokens=4, **ONLY_WORDS)
    yield same_answer("it answers as when cold", reply, reply_when_cold(lab, "dense", prompt))
    computed = reply.usage.get("prompt_tokens", 0) - (reply.cached_tokens or 0)
    yield Check("it reuses the conversation", computed <= 4, f"{computed} tokens computed")


def chat_past_the_window(lab: Lab) -> Evidence:
    """Plain turns take a sliding-window model past its window of 64."""
    prompt = words(70)
    with serve(lab, kind="sliding") as server:
        for turn in range(3):
            reply = server.complete(prompt, max_tokens=4, **ONLY_WORDS)
            if turn < 2 and reply.ok:
                prompt = f"{continued(prompt, reply)} {words(5, turn)}"
    yield same_answer("it answers as when cold", reply, reply_when_cold(lab, "sliding", prompt))


def wrapped_over_long_and_empty_rows(lab: Lab) -> Evidence:
    """Rows go through merge, extend and extract, and must come back as they were."""
    # Each says whether the cache has a window, which rows are merged, and which extend them.
    joins: list[list[Any]] = [
        [True, ["wrapped", "short"], []],
        [True, ["over-long", "short"], []],
        [True, ["wrapped"], ["short"]],
        *([windowed, ["emptied", "short"], []] for windowed in (True, False)),
        *([windowed, ["empty", "empty"], ["short"]] for windowed in (True, False)),
        *([windowed, ["wrapped"], ["empty", "empty"]] for windowed in (True, False)),
        [False, ["empty"], ["empty", "empty"]],
    ]
    faults = lab.call(cache_rows.all_joins, joins)
    for (windowed, left, right), fault in zip(joins, faults, strict=True):
        claim = f"{'rotating' if windowed else 'plain'} {left}"
        if right:
            claim += f" extended by {right}"
        yield Check(claim, not fault, fault or "right")


def row_shorter_than_its_offset(lab: Lab) -> Evidence:
    """A row of 8 entries claims an offset of 8777."""
    outcome = lab.attempt(cache_rows.merge_short_row)
    yield Check("merge refuses it and says why", "cache is damaged" in outcome, outcome)


def continue_damaged(folder: str, damage: str) -> list[list[int]]:
    model = load(folder)
    tokens = some_tokens(40)
    store = new_store()
    held = 25 if damage == "is five tokens short" else 30
    cache = prefilled(model, tokens[:held])
    store.insert_cache("model", tokens[:30], cache)
    if damage == "lost rows while stored":
        cache[0].keys = cache[0].keys[..., :8, :]
        cache[0].values = cache[0].values[..., :8, :]
        cache[0]._idx = 8
    cache, rest = store.fetch_nearest_cache("model", tokens)
    host = Host(model)
    uid = host.insert(rest, 6, caches=cache)
    host.finish()
    return [host.output[uid], alone(model, tokens, 6)]


def damaged_cache_in_the_store(lab: Lab) -> Evidence:
    """A stored cache disagrees with its tokens, or with its offset."""
    for damage in ("is five tokens short", "lost rows while stored"):
        outcome = lab.attempt(continue_damaged, tiny_model(lab, "sliding"), damage)
        yield matches_alone(f"a cache that {damage} is recomputed", outcome)


def prefill_together(folder: str) -> list[list[list[int]]]:
    model = load(folder)
    host = Host(model, prefill_step_size=16)
    prompts = [some_tokens(length, seed=length) for length in (40, 7, 12, 30)]
    uids = [host.insert(list(prompt), 6) for prompt in prompts[:2]]
    host.step()
    uids += [host.insert(list(prompt), 6) for prompt in prompts[2:]]
    host.finish()
    return [[host.output[uid] for uid in uids], [alone(model, prompt, 6) for prompt in prompts]]


def hybrid_prompts_of_unequal_length(lab: Lab) -> Evidence:
    """Cold prompts join one another in the middle of their prefill."""
    padded = lab.without("mlx-lm.unpadded-prefill")
    outcome = lab.attempt(prefill_together, tiny_model(lab, "hybrid"), variables=padded)
    yield matches_alone("each gets its answer alone", outcome)


CASES = [
    Case("mlx-lm.exact-cache-hit", exact_hit),
    Case("mlx-lm.exact-cache-hit", exact_hit_on_a_hybrid_model),
    Case("mlx-lm.draft-cache-key", next_turn_with_a_draft_model),
    Case("mlx-lm.cache-merge-guard", chat_past_the_window),
    Case("mlx-lm.cache-merge-guard", wrapped_over_long_and_empty_rows),
    Case("mlx-lm.cache-merge-guard", hybrid_prompts_of_unequal_length),
    Case("mlx-lm.cache-merge-guard", row_shorter_than_its_offset, injected=True),
    Case("mlx-lm.cache-merge-guard", damaged_cache_in_the_store, injected=True),
]
