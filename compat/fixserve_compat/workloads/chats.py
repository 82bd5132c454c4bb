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
    """A system prompt and `turns` user messages. Every third is followed by a tool's result."""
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
    """Requests in order, to a cold server."""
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
    """The scenes that edit do so in a chat that was resumed."""
    return COLD_EDIT_ALLOWANCE if scene.startswith("edit") else ALLOWANCE


def shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def judge_scenes(ask: Ask, floors: list[int], cold: list[str], label: str = "") -> Iterator[Check]:
    """`floors` are a dense model's computed tokens, and `cold` the texts of cold runs."""
    for (name, messages), floor, text in zip(scenes(), floors, cold, strict=True):
        reply = ask(messages)
        computed = computed_tokens(reply)
        holds = reply.ok and reply.text == text and computed <= floor + allowance_for(name)
        seen = f"{reply}; computed {computed} where a dense model computes {floor}"
        right = "" if reply.text == text else f"; a cold run says {text!r}"
        yield Check(
            f"{label}{name}: the cold run's text, with little computed", holds, seen + right
        )


def computed_tokens(reply: Reply) -> int:
    return int(reply.usage.get("prompt_tokens", 0) - (reply.cached_tokens or 0))


def dense_floors(prompts: list[list[int]]) -> list[int]:
    """What is left of each prompt after the longest start that it shares with an earlier one."""
    return [
        max(1, len(prompt) - max((shared_length(prompt, p) for p in prompts[:index]), default=0))
        for index, prompt in enumerate(prompts)
    ]
