"""The end of the context."""

from fixserve.protocol.paths import at
from fixserve_compat import Check, Evidence, Lab
from fixserve_compat.agents.cases.common import asking, on_each
from fixserve_compat.agents.helper import CHAT, RAMBLE, helper
from fixserve_compat.workloads.requests import words

# More than mlx-lm's default limit. llama.cpp rounds a size up to a multiple of 256.
_CONTEXT = 768


def full_context(lab: Lab) -> Evidence:
    """A prompt is longer than the context, and a reply would never end."""
    with asking(lab, model=helper(_CONTEXT), gateway=False) as ask:
        for stream in (True, False):
            reply = ask(CHAT, words(_CONTEXT), stream=stream, max_tokens=2).reply
            is_worded = f"maximum context length is {_CONTEXT} tokens" in str(reply.error)
            seen = (reply.status, at(reply.error, ("code",)), is_worded)
            right = (400, "context_length_exceeded", True)
            yield Check(
                f"it is refused in OpenAI's words, stream={stream}", seen == right, str(reply)
            )
        said = ask(CHAT, RAMBLE)
        total = said.reply.usage.get("total_tokens", 0)  # mlx-lm 0.31.2 stops a token early
        yield Check(
            "a reply with no limit fills the context", _CONTEXT - total in (0, 1), str(said)
        )


CASES = on_each("context-limit", full_context)
