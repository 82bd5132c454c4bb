"""A scripted model that thinks without end, loops or calls tools, for the fields of requests."""

from pathlib import Path

from fixserve_compat.agents.helper import GREETING, HEARD, LOOK, SECRET
from fixserve_compat.agents.scripted import after_thinking, qwen_call, scripted_model
from fixserve_compat.agents.scripted_writer import FOR_EVER

# The cues. A later one beats an earlier one.
TWO_CALLS = "CUE_TWO_CALLS"
FREE_TEXT = "CUE_FREE_TEXT"
BROOD = "CUE_BROOD"
RAMBLE = "CUE_RAMBLE"
ENDLESS_CALL = "CUE_ENDLESS_CALL"
# What the model says once its endless thought has been closed.
DECIDED = "Decided at last."
FIRST_THOUGHT = "A greeting."
# With these fields it can say only " l" and " T", of which the first is 2.7 times as likely.
TWO_WORDS = {"logit_bias": {"303": 9000, "312": 8999}, "repeat_penalty": 1}
_SCRIPTS = {
    "": after_thinking(FIRST_THOUGHT, GREETING),
    LOOK: after_thinking("I should look.", qwen_call("look", path="my café", depth="2")),
    TWO_CALLS: after_thinking(
        "Both.", f"{qwen_call('look', path='a', depth='1')}\n{qwen_call('wipe', path='b')}"
    ),
    FREE_TEXT: after_thinking("An edit.", qwen_call("edit", input="+ fig")),
    BROOD: f"Hmm{FOR_EVER}</think>\n\n{DECIDED}",
    RAMBLE: after_thinking("No end.", f"Well{FOR_EVER}"),
    ENDLESS_CALL: after_thinking(
        "A long one.", f"<tool_call>\n<function=look>\n<parameter=path>\nx{FOR_EVER}"
    ),
    SECRET: after_thinking("Found it.", HEARD),
}


def thinker() -> Path:
    """Return the folder of the scripted model that knows the cues above."""
    return scripted_model(_SCRIPTS)


def recommending(**sampling: float) -> Path:
    """Return the folder of a scripted model that recommends this sampling."""
    return scripted_model({"": GREETING}, sampling=sampling)
