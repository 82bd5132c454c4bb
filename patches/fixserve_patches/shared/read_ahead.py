"""Holds what the gateway and a server agree on, to read a conversation ahead of its next turn."""

from collections.abc import Callable

# A chat with this field is only to be read, up to where its last message has `NEXT_MESSAGE`.
READ_AHEAD = "fixserve_read_ahead"
NEXT_MESSAGE = "Fixservenextmessage"
# The user's own words may merge with the tokens just before them.
UNSURE_TOKENS = 2
# With fewer tokens than this to read, the next turn hardly waits for them.
WORTH_READING = 64
# A request that arrives meanwhile waits for the step that has begun, so one should take this long.
STEP_SECONDS = 0.04
SMALLEST_STEP = 32
# No template writes more than this after the user's words.
_LONGEST_ENDING = 256


def up_to_the_next_message(prompt: list[int], decode: Callable[[list[int]], str]) -> list[int]:
    """Return the tokens with which the next turn begins, whatever the user writes."""
    for count in range(1, _LONGEST_ENDING):
        if NEXT_MESSAGE in decode(prompt[-count:]):
            return prompt[: -count - UNSURE_TOKENS]
    return []
