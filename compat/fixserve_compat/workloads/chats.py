"""The chat workload by which every `checkpoint-rescue` is judged."""

from collections.abc import Callable, Iterator
from typing import Any

from fixserve_compat import Check, Reply
from fixserve_compat.workloads.requests import words

Messages = list[dict[str, Any]]
Ask = Callable[[Messages], Reply]

# What a dense model computes is the floor, and a rescued model may compute this much more.
ALLOWANCE = 32
# History that arrives cold is read in pieces of at least 256 tokens.
COLD_EDIT_ALLOWANCE = ALLOWANCE + 256


def history(turns: int, *, topic: str = "Fruit", system: int = 60, size: int = 10) -> Messages:
    """Return a chat with a system prompt and `turns` user messages.

    Every third of them is followed by a tool's result.
    """
    messages: Messages = [{"role": "system", "content": words(system)}]
    for turn in range(turns):
        if turn:
            messages.append({"role": "assistant", "content": f"Reply {turn}: {words(size, turn)}"})
        messages.append({"role": "user", "content": f"{topic} {turn}: {words(size, turn + 5)}"})
        if turn % 3 == 1:
            result = f"{topic} result {turn}: {words(size, turn + 2)}"
            messages.append({"role": "tool", "tool_call_id": "call", "content": result})
    return messages


def edited(messages: Messages, role: str, number: int) -> Messages:
    """Replace the `number`th message of a role, and drop all after it."""
    index = [i for i, message in enumerate(messages) if message["role"] == role][number - 1]
    return [*messages[:index], messages[index] | {"content": "Never mind that."}]


def text_only(messages: Messages) -> Messages:
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def scenes(**sizes: Any) -> list[tuple[str, Messages]]:
    """Return the named chats that are sent to a cold server, in their order."""
    resumed = history(9, **sizes)
    return [
        ("resume", resumed),
        ("next turn", history(10, **sizes)),
        ("regenerate", history(10, **sizes)),
        ("edit a user message", edited(resumed, "user", 8)),
        ("edit a tool's result", edited(resumed, "tool", 1)),
        ("new chat", history(1, topic="Other", **sizes)),
        ("second conversation", history(2, topic="Other", **sizes)),
        ("back to the first", history(11, **sizes)),
        ("back to the second", history(3, topic="Other", **sizes)),
    ]


def allowance_for(scene: str) -> int:
    """Return how many more tokens than a dense model a rescued one may compute in a scene.

    A scene that edits does so in a chat that was resumed, and so arrived cold.
    """
    return COLD_EDIT_ALLOWANCE if scene.startswith("edit") else ALLOWANCE


def shared_length(first: list[int], second: list[int]) -> int:
    """Return the length of the prefix that two prompts share."""
    for index, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return index
    return min(len(first), len(second))


def judge_scenes(ask: Ask, floors: list[int], cold: list[str], label: str = "") -> Iterator[Check]:
    """Send each scene, and check its text and the number of tokens that it computes.

    `floors` are the tokens that a dense model computes, and `cold` the texts of cold runs.
    """
    for (name, messages), floor, text in zip(scenes(), floors, cold, strict=True):
        reply = ask(messages)
        computed = computed_tokens(reply)
        holds = reply.ok and reply.text == text and computed <= floor + allowance_for(name)
        seen = f"{reply}; computed {computed} where a dense model computes {floor}"
        if reply.text != text:
            seen += f"; a cold run says {text!r}"
        yield Check(f"{label}{name}: the cold run's text, with little computed", holds, seen)


def computed_tokens(reply: Reply) -> int:
    return int(reply.usage.get("prompt_tokens", 0) - (reply.cached_tokens or 0))


def dense_floors(prompts: list[list[int]]) -> list[int]:
    """Return, for each prompt, how many tokens follow its longest prefix in an earlier one."""
    floors = []
    for index, prompt in enumerate(prompts):
        cached = max((shared_length(prompt, earlier) for earlier in prompts[:index]), default=0)
        floors.append(max(1, len(prompt) - cached))
    return floors
