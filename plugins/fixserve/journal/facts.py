"""Defines what a server and its fixes can report about a request."""

from typing import Literal, TypedDict

# So many tokens may be computed again without counting as a miss. A template's last tokens always
# are, and a cache may keep whole blocks only.
SLACK_TOKENS = 32

Source = Literal["memory", "checkpoint", "disk", "reading ahead"]
# The server has looked into its cache for a prefix that it had computed before. That was gone, or
# it was there in a state that cannot be cut back to it, or the server keeps none at all.
Loss = Literal["evicted", "checkpoint", "disabled"]


class Facts(TypedDict, total=False):
    """Holds what is known of a request. Times are those of `time.time`."""

    # The request starts over, so the counts of its prompt do too.
    starts_over: bool
    has_begun: bool
    began: float
    first_token: float
    # The model that serves it, and whether that one's template prints the date.
    model: str
    prints_date: bool
    prompt: int
    # A server tells either how many of those it has found, or those that it computes, bit by bit.
    cached: int
    computed: int
    # How far the prefill has got.
    read: int
    # The longest prefix that the prompt has in common with an earlier one.
    shared: int
    loss: Loss
    source: Source
    # The tokens that a fix has added to those that the server found by itself. They add up.
    saved: int
    # This ends a reply. It adds up over a request's choices, whose prompt counts once.
    generated: int
    # The id of a fix that has acted on the request.
    fix: str


def prints_date(template: object) -> bool:
    """Return whether a chat template's source asks for today's date."""
    return "strftime_now" in str(template)
