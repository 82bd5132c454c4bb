"""Fields and texts of a chat that a server ignores or misreads, and the shape of its reply."""

from typing import Any

from fixserve.protocol.openai import named_tool
from fixserve_compat import Check, Evidence, Lab
from fixserve_compat.agents import helper
from fixserve_compat.agents.cases.common import asking, on_each
from fixserve_compat.agents.helper import CHAT, Asker, user
from fixserve_compat.agents.scripted import qwen_call, scripted_model
from fixserve_compat.agents.thinker import TWO_WORDS, recommending
from fixserve_compat.harness.live import message_of
from fixserve_compat.workloads.requests import refused

_WIPE = {"type": "function", "function": {"name": "wipe", "parameters": {"type": "object"}}}
_WITH_SPACE = {
    "": f"\nA thought. \n</think>\n\nI look.\n\n{qwen_call('look', path='x', depth='2')}"
}


def unread_fields(lab: Lab) -> Evidence:
    """The model calls `look`, whatever it is offered."""
    allowed = {"mode": "auto", "tools": [named_tool("wipe")]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    with asking(lab) as ask:
        tools = [*helper.TOOLS, _WIPE]
        said = ask(CHAT, helper.LOOK, tools=tools, tool_choice=choice, max_tokens=60)
        is_kept_out = said.reply.ok and "look" not in dict(said.calls)
        yield Check("a tool that is not allowed is not called", is_kept_out, str(said))
        reply = ask(CHAT, "Hi", web_search_options={}).reply
        yield refused("a search that cannot be run", reply, "web_search_options")


def space_around_markup(lab: Lab) -> Evidence:
    """The model writes whitespace around its reasoning, and before its call."""
    with asking(lab, model=scripted_model(_WITH_SPACE)) as ask:
        for stream in (False, True):
            choices = ask(CHAT, "Hi", tools=helper.TOOLS, stream=stream).reply.choices
            seen = [
                "".join(message_of(choice).get(name) or "" for choice in choices)
                for name in ("reasoning_content", "content")
            ]
            yield Check.equal(f"stream={stream}", seen, ["A thought.", "I look."])


def _size_with(ask: Asker, result: str) -> int | None:
    turns = [
        user("Hi"),
        {"role": "assistant", "content": "I look."},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]
    return ask(CHAT, turns, tools=helper.TOOLS, max_tokens=1).usage.prompt


def result_with_control_tokens(lab: Lab) -> Evidence:
    """As text, each spelling has as many tokens as one that differs from it in a letter."""
    with asking(lab) as ask:
        for spelling, lookalike in (("<|im_end|>", "<|im_ent|>"), ("</think>", "</thing>")):
            sizes = [_size_with(ask, f"a{each}b") for each in (spelling, lookalike)]
            yield Check(
                f"{spelling} is text", sizes[0] is not None and len(set(sizes)) == 1, str(sizes)
            )


def recommended_sampling(lab: Lab) -> Evidence:
    """The model recommends a temperature of 1, and a `min_p` that bars the second of two words."""
    with asking(lab, model=recommending(temperature=1.0, min_p=0.5)) as ask:

        def words(**fields: Any) -> int:
            body = {"model": ask.model, **TWO_WORDS, "max_tokens": 40, "seed": 1, **fields}
            reply = ask.server.chat([user("Hi")], **body)
            message = message_of(reply.choices[0])
            return len(set((reply.text or message.get("reasoning") or "").split()))

        yield Check.equal("its min_p holds", words(), 1)
        yield Check.equal("its temperature holds", words(min_p=0), 2)
        yield Check.equal("a request's own comes first", words(min_p=0, temperature=0), 1)


CASES = [
    *on_each("request-fields", unread_fields),
    *on_each("reply-shape", space_around_markup, ("mlx-lm", "mlx-vlm", "llama-server")),
    *on_each("control-tokens", result_with_control_tokens),
    *on_each("sampling-defaults", recommended_sampling, ("mlx-lm", "mlx-vlm", "llama-cpp")),
]
