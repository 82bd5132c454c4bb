"""Says a budget for thinking in llama-server's own fields."""

from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.setup import Setup
from fixserve_patches.shared.tool_calls import channels

# A chat with this field ends with a thought that is to be closed at once.
CLOSE_THOUGHT = "fixserve_close_thought"


def budget_fields(setup: Setup, budget: int) -> Body:
    """Return the fields with which the server closes a thought after so many tokens."""
    if not all(sign in setup.chat_template for sign in channels.SIGNS):
        return {"thinking_budget_tokens": budget}
    # Older builds know no tags for gpt-oss. Later ones put their own in the place of these.
    return {
        "thinking_budget_tokens": budget,
        "reasoning_budget_tokens": budget,
        "reasoning_budget_start_tag": channels.ANALYSIS,
        "reasoning_budget_end_tag": channels.END,
        "reasoning_budget_message": "",
    }
