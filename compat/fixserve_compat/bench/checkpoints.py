"""Measures what checkpoints save, what they cost a cold request, and how much memory they take."""

from functools import partial

from fixserve_compat import Lab
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.scenes import LONG, SETUPS, Setup, script
from fixserve_compat.bench.turns import seconds_in_turns
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.llama_cpp import inside
from fixserve_compat.llama_server.serving import computed_so_far
from fixserve_compat.workloads import chats

_PAIRS_PER_ROUND = 4
_MEMORY_TURNS = 200


def first_token_title(name: str, tokens: int) -> str:
    return f"first-token-{name}" if tokens == LONG else f"first-token-{tokens}-{name}"


def first_token(testbed: Testbed, name: str, pairs: int, tokens: int = LONG) -> list[Comparison]:
    """Time a request for two tokens in each scene. A round is slow, so it stands for four pairs."""
    setup = SETUPS[name]
    steps = script(tokens)
    title = first_token_title(name, tokens)
    targets = {"cold": 1.10, **dict.fromkeys(setup.recomputing, 0.10)} if tokens == LONG else {}
    results = {
        scene: Comparison(f"{title} {scene}", "ms", "ratio at most", targets.get(scene))
        for scene, _ in steps
        if scene
    }
    for _ in range(max(1, pairs // _PAIRS_PER_ROUND)):
        with (
            testbed.unpatched() as bare,
            testbed.patched() as fixed,
            setup.serve(bare) as first,
            setup.serve(fixed) as second,
        ):
            for scene, messages in steps:
                seconds = seconds_in_turns((first, second), partial(setup.ask, messages))
                if scene:
                    results[scene].add(seconds[0] * 1000, seconds[1] * 1000)
    return list(results.values())


def computed_tokens(testbed: Testbed, name: str, pairs: int) -> list[Comparison]:
    """Count the prompt tokens computed in a long chat. They do not vary, so one pair does."""
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        unpatched = _count_each_scene(SETUPS[name], bare)
        patched = _count_each_scene(SETUPS[name], fixed)
    results = []
    for scene, count in unpatched.items():
        title = f"computed-tokens-{name} {scene}"
        allowance = chats.allowance_for(scene)
        result = Comparison(title, "tokens", "difference at most", allowance)
        result.add(count, patched[scene])
        results.append(result)
    return results


def _count_each_scene(setup: Setup, lab: Lab) -> dict[str, int]:
    options = {}
    if setup.server == "llama-cpp":  # only a fork can be prepared, and nothing is timed here
        options = {"prepare": (inside.count_prompt_tokens,), "gateway": False, "fresh": False}
    counts = {}
    total = 0
    with setup.serve(lab, **options) as server:
        for scene, messages in script(LONG):
            before = total
            reply = setup.ask(messages, server)
            if setup.server == "llama-server":
                total = computed_so_far(server)
            elif setup.server == "llama-cpp":
                total = inside.prompt_tokens_decoded(lab.directory)
            else:
                total += chats.computed_tokens(reply)
            if scene:
                counts[scene] = total - before
    return counts


def memory(testbed: Testbed, name: str, pairs: int) -> list[Comparison]:
    """Read the checkpoints' bytes after each of 200 turns, under a budget that is too small."""
    setup = SETUPS[name]
    budget = setup.tight_budget
    result = Comparison(f"memory-{name} (budget, held)", "MB", "peak ratio at most", 1.0)
    variables = {"FIXSERVE_CHECKPOINT_BYTES": str(budget)}
    with testbed.patched() as lab, setup.serve(lab, variables=variables) as server:
        for turn in range(1, _MEMORY_TURNS + 1):
            reply = setup.ask(chats.history(turn, size=1), server)
            if turn > 1 and chats.computed_tokens(reply) > 100:
                raise RuntimeError(f"turn {turn} computed {chats.computed_tokens(reply)} tokens")
            held = server.get("/fixserve/status").events[0]["checkpoint_bytes"]["held"]
            result.add(budget / 1e6, held / 1e6)
    return [result]
