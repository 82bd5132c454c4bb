"""Checks how many prompt tokens each kind of turn computes."""

from collections.abc import Iterator
from typing import Any

from fixserve_compat.doctor.findings import Finding, Verdict
from fixserve_compat.doctor.server_probe import Asked, ServerProbe
from fixserve_compat.workloads.chats import COLD_EDIT_ALLOWANCE, Messages, computed_tokens, edited
from fixserve_compat.workloads.requests import words

# For a template's own tokens, and for servers that keep their state only every 64 tokens.
_ALLOWANCE = 110
_LONG_ENOUGH_SECONDS = 1.0
_EDIT = "an edit of the third message from the user"


def _turns(nonce: str) -> list[tuple[str, Messages]]:
    chat: Messages = [{"role": "system", "content": f"{nonce} {words(160)}"}]
    for turn in range(3):
        if turn:
            chat.append({"role": "assistant", "content": words(70, turn)})
        chat.append({"role": "user", "content": f"Part {turn}: {words(70, turn + 5)}"})
    longer = [
        *chat,
        {"role": "assistant", "content": "Noted."},
        {"role": "user", "content": "Go on."},
    ]
    return [
        ("a resumed chat", chat),
        ("the next turn", longer),
        ("the same again", longer),
        (_EDIT, edited(chat, "user", 3)),
        ("a new chat with that system prompt", edited(chat, "user", 1)),
    ]


def _finding(probe: ServerProbe, question: str, settings: dict[str, Any]) -> Finding:
    cures = {"*": "checkpoint-rescue"}
    turns: dict[str, Asked] = {}
    for name, messages in _turns(probe.nonce()):
        reply = probe.ask(messages, max_tokens=1, **settings)
        turns[name] = reply
        if not reply.ok:
            verdict: Verdict = "fault" if len(turns) > 1 else "cannot tell"
            failure = f"{name} fails: {reply}"
            return Finding(question, verdict, [failure], cures, list(turns.values()))
    if probe.kind == "mlx-vlm" and not any(reply.cached_tokens for reply in turns.values()):
        return Finding(
            question, "cannot tell", ["Its prompt cache is off. APC_ENABLED=1 turns it on."]
        )
    if any(reply.cached_tokens is None for reply in turns.values()):
        least = probe.ask(probe.fresh("Hi"), max_tokens=1, **settings).seconds
        verdict, evidence = judge_by_time({n: reply.seconds for n, reply in turns.items()}, least)
    else:
        excess = [
            computed_tokens(reply) - (COLD_EDIT_ALLOWANCE if name == _EDIT else _ALLOWANCE)
            for name, reply in turns.items()
        ]
        verdict = "fault" if max(excess[1:]) > 0 else "sound"
        evidence = [
            f"{name}: {computed_tokens(reply)} of {reply.usage['prompt_tokens']} tokens"
            for name, reply in turns.items()
        ]
    return Finding(question, verdict, evidence, cures, list(turns.values()))


def judge_by_time(seconds: dict[str, float], least: float) -> tuple[Verdict, list[str]]:
    """Judge turns by their times. The first is cold, and `least` is that of a very short chat."""
    cold, *later = seconds.values()
    silent = "Replies do not say how much was cached"
    if cold < max(_LONG_ENOUGH_SECONDS, 5 * least):
        return "cannot tell", [f"{silent}, and come too soon to tell by their time."]
    # One slow reply may be another client's doing.
    slow = sum(time > 0.6 * cold for time in later)
    quick = all(time < least + 0.2 * cold for time in later)
    evidence = [f"{name}: {time:.2f} s" for name, time in seconds.items()]
    verdict: Verdict = "sound" if quick else "cannot tell"
    if slow > 1:
        verdict = "fault"
    return verdict, [f"{silent}, so this goes by their time.", *evidence]


def recomputed_tokens(probe: ServerProbe) -> Iterator[Finding]:
    """Hold a chat with a next turn, a repeat, an edit and a new start."""
    yield _finding(probe, "Are prompt tokens computed again without need?", {})
    if probe.kind == "mlx-lm":
        yield _finding(probe, "Are they, for requests with a seed?", {"seed": 1})
