"""Checks that nothing but the request decides a greedy answer.

Rounding changes a close choice now and then, and a fault changes most answers. So each probe
tries several prompts, and weighs a lone difference by how close that choice was.
"""

import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fixserve_compat.doctor.findings import Finding, Verdict
from fixserve_compat.doctor.server_probe import Asked, ServerProbe
from fixserve_compat.harness.live import Reply
from fixserve_compat.workloads.requests import words

_TOPICS = ("rivers", "bread", "chess", "winter", "trains")
# Half precision moves a log-probability by less than this.
_CLOSE = 0.3
# A penalty turned into a reward makes any model say what it has seen, so its history shows.
_REWARDS = {
    "repetition_penalty": 0.05,
    "repeat_penalty": 0.05,
    "presence_penalty": -30,
    "frequency_penalty": -30,
}

# Exchanges in order, of which the first and the last should have the same answer.
Trial = tuple[Asked, ...]


def _prompts(probe: ServerProbe) -> Iterator[list[dict[str, Any]]]:
    return (probe.fresh(f"Write about {topic}.") for topic in _TOPICS)


def _was_close(first: Reply, second: Reply) -> bool:
    """Return whether the two tokens at which the replies part were about as likely."""
    for one, other in zip(first.logprobs, second.logprobs, strict=False):
        if (one.get("id"), one.get("token")) != (other.get("id"), other.get("token")):
            return bool(abs(one["logprob"] - other["logprob"]) < _CLOSE)
    return False


def _compare(question: str, trials: list[Trial], how: str, cures: dict[str, str]) -> Finding:
    """Judge whether each trial's last answer equals its first. `how` describes a trial."""
    refused = next((trial[0] for trial in trials if not trial[0].ok), None)
    if refused:
        return Finding(question, "cannot tell", [f"{how}: the request itself fails with {refused}"])
    differing = [t for t in trials if not t[-1].ok or t[0].text.strip() != t[-1].text.strip()]
    unexplained = [t for t in differing if not t[-1].ok or not _was_close(t[0], t[-1])]
    any_failed = any(not trial[-1].ok for trial in differing)
    most_differ = 2 * len(differing) > len(trials)
    verdict: Verdict = "cannot tell" if unexplained else "sound"
    if any_failed or (unexplained and most_differ):
        verdict = "fault"
    evidence = [f"{how}: {len(differing)} of {len(trials)} answers differ"]
    if len(differing) > len(unexplained):
        evidence.append(f"{len(differing) - len(unexplained)} part at a near tie, as by rounding")
    evidence += (f"{trial[0]}, then {trial[-1]}" for trial in unexplained[:3])
    return Finding(question, verdict, evidence, cures, next(iter(unexplained), ()))


def _scores(probe: ServerProbe) -> dict[str, Any]:
    """Return the settings that ask for log-probabilities, if the server gives them."""
    reply = probe.ask(probe.fresh("Hello"), max_tokens=1, logprobs=True)
    return {"logprobs": True} if reply.ok and reply.logprobs else {}


def cache_hits(probe: ServerProbe) -> Iterator[Finding]:
    """Send a chat cold, and again once a longer one is in the cache."""
    trials: list[Trial] = []
    scores = _scores(probe)
    for messages in _prompts(probe):
        cold = probe.ask(messages, **scores)
        later = [{"role": "assistant", "content": words(80)}, {"role": "user", "content": "Go on."}]
        longer = probe.ask([*messages, *later], max_tokens=1)
        trials.append((cold, longer, probe.ask(messages, **scores)))
    how = "a new chat, one more turn, then the first request again"
    yield _compare("Does a cache hit change the answer?", trials, how, {"*": "checkpoint-rescue"})


def penalties_on_cache_hits(probe: ServerProbe) -> Iterator[Finding]:
    """Send a request with a penalty twice."""
    # A seed sends mlx-lm down its other path.
    for name, extra in (("with a penalty", {}), ("with a penalty and a seed", {"seed": 1})):
        settings: dict[str, Any] = {"repetition_penalty": 0.05, **extra}
        trials: list[Trial] = [
            (probe.ask(m, **settings), probe.ask(m, **settings)) for m in _prompts(probe)
        ]
        how = f"the same request twice, with {json.dumps(settings)}"
        yield _compare(
            f"Does a cache hit change the answer {name}?", trials, how, {"*": "token-buffer-seed"}
        )


def _beside(probe: ServerProbe, ask: Callable[[], Asked]) -> tuple[Asked, Asked]:
    """Return the reply to `ask`, and that of a hot stream which ran when it was sent."""
    begun = threading.Event()
    hot = {"temperature": 1.9, "max_tokens": 24, "stream": True}
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(lambda: probe.ask(probe.fresh("Tell a long story."), begun.set, **hot))
        stream.add_done_callback(lambda _: begun.set())
        begun.wait()
        return ask(), stream.result()


def neighbours(probe: ServerProbe) -> Iterator[Finding]:
    """Send a chat alone, and again beside a stream with other settings."""
    trials: list[Trial] = []
    streams: list[Asked] = []
    scores = _scores(probe)
    for messages in _prompts(probe):
        alone = probe.ask(messages, **scores)
        together, stream = _beside(probe, partial(probe.ask, messages, **scores))
        trials.append((alone, stream, together))
        streams.append(stream)
    how = "alone, then beside a stream at temperature 1.9"
    cures = {"mlx-vlm": "shared-batch", "mlx-lm": "prefill-alone", "*": "graceful-decode"}
    yield _compare("Does a neighbour change the answer?", trials, how, cures)
    broken = [str(stream) for stream in streams if not stream.ok]
    evidence = [f"{len(broken)} of {len(streams)} streams did not finish", *broken[:3]]
    cures = {"llama-cpp": "queue-requests", "*": "graceful-decode"}
    verdict: Verdict = "cannot tell" if broken else "sound"
    if len(broken) > 1:
        verdict = "fault"
    yield Finding(
        "Does a second request break off a stream?", verdict, evidence, cures, trials[0][1:]
    )


def penalty_names(probe: ServerProbe) -> Iterator[Finding]:
    """Send each name of a penalty, with a value that has to change the answer."""
    chats = list(_prompts(probe))[:3]
    plain = []
    for chat in chats:
        probe.ask(chat)  # so that every reply that is compared comes from the cache
        plain.append(probe.ask(chat))
    ignored: list[Asked] = []
    evidence = []
    for name, reward in _REWARDS.items():
        outcome = "changes nothing"
        for chat, usual in zip(chats, plain, strict=True):
            reply = probe.ask(chat, None, **{name: reward})
            if not reply.ok or reply.text != usual.text:
                outcome = "works" if reply.ok else "is refused, and so not ignored"
                break
        evidence.append(f"{name} {reward} {outcome}")
        if outcome == "changes nothing":
            ignored.append(reply)
    verdict: Verdict = "fault" if ignored else "sound"
    if len(ignored) == len(_REWARDS):  # the model may be one that no penalty can move
        verdict = "cannot tell"
    question = "Is a penalty ignored under one of its names?"
    yield Finding(question, verdict, evidence, {"*": "request-checks"}, [plain[-1], *ignored])
