"""Has a model go on with the assistant's message that a history ends with.

That message gets a mark at its end, and the prompt is cut there. So the template writes all that
comes before the text as it always does, and nothing after it.
"""

from fixserve.protocol.openai import prefill_of
from fixserve_patches.shared.history.content import Message

END = "FixserveEndOfPrefill9f3c"


def with_end_marked(messages: list[Message]) -> list[Message]:
    """Return a history with the mark after its prefill, if it has one."""
    text = prefill_of({"messages": messages})
    return [*messages[:-1], {**messages[-1], "content": text + END}] if text else messages


def cut_at_the_end(prompt: str) -> str:
    """Return a prompt up to its last mark, or all of one that has none."""
    before, found, _ = prompt.rpartition(END)
    return before if found else prompt
