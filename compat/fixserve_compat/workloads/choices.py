"""The requests by which every `choices` is judged."""

from collections.abc import Callable, Iterator

from fixserve_compat import Check, Reply
from fixserve_compat.harness.live import message_of
from fixserve_compat.workloads.requests import WORDS

# This bias is strong enough for a high temperature.
_ONLY_WORDS = dict.fromkeys(map(str, WORDS), 200)


def texts_of(reply: Reply) -> dict[int, str]:
    """Return the content of each choice, by its index."""
    texts: dict[int, str] = {}
    for choice in reply.choices:
        index = choice.get("index", 0)
        texts[index] = texts.get(index, "") + (message_of(choice).get("content") or "")
    return texts


def _stripped_texts_of(reply: Reply) -> dict[int, str]:
    return {index: text.strip() for index, text in texts_of(reply).items()}


def gives_n_choices(ask: Callable[..., Reply], *, reads_seeds: bool = True) -> Iterator[Check]:
    """Check replies with several choices. `ask` sends a chat with the settings that it is given."""
    sampled = {"temperature": 5, "max_tokens": 10, "min_p": 0, "logit_bias": _ONLY_WORDS}
    whole = ask(n=8, **sampled)
    texts = texts_of(whole)
    yield Check("eight choices, all different", len(set(texts.values())) == 8, f"{whole} {texts}")
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    stream = ask(n=3, seed=5, **usage, **sampled)
    again = ask(n=3, seed=5, **sampled)
    yield Check.equal("a stream has three", sorted(texts_of(stream)), [0, 1, 2])
    streamed = _stripped_texts_of(stream)
    if reads_seeds:
        yield Check.equal("a seed gives the same three again", streamed, _stripped_texts_of(again))
    yield Check.equal("and they differ", len(set(streamed.values())), 3)
    ids = {event.get("id") for event in stream.events if isinstance(event, dict)}
    yield Check.equal(
        "ids and ends in the stream", (len(ids), stream.events.count("[DONE]")), (1, 1)
    )
    written = stream.usage.get("completion_tokens", stream.usage.get("output_tokens"))
    yield Check.equal("its usage counts all", written, 30)
