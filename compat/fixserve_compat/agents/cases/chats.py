"""Chat completions: what a history may hold, and what a reply must say."""

from itertools import product
from typing import Any

from fixserve.protocol.openai import text_part, tool_call
from fixserve.protocol.paths import at, objects_in
from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.agents import helper
from fixserve_compat.agents.cases.common import asking, on_each
from fixserve_compat.agents.helper import CHAT, SECRET, TOOLS, user
from fixserve_compat.workloads.requests import words


def _called(arguments: str, content: str | None = None) -> list[dict[str, Any]]:
    calls = [tool_call("call_1", "look", arguments)]
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Two figs."}
    return [user("Look."), {"role": "assistant", "content": content, "tool_calls": calls}, result]


def unusual_histories(lab: Lab) -> Evidence:
    """The model says whether a word of each history has reached it, under Qwen3.5's template."""
    system = {"role": "system", "content": "Be brief."}
    secret = {"role": "system", "content": SECRET}
    histories = {
        "developer": [secret | {"role": "developer"}, user("Hi")],
        "a second system message": [system, secret, user("Hi")],
        "a late system message": [system, user("Hi"), secret],
        "parts": [system | {"content": [text_part("Be brief."), text_part(SECRET)]}, user("Hi")],
        "a call with null content": _called(f'{{"path": "{SECRET}"}}'),
        "cut arguments": _called(f'{{"path": "{SECRET}', ""),
    }
    with asking(lab, gateway=False) as ask:
        for name, history in histories.items():
            said = ask(CHAT, history, tools=TOOLS)
            yield Check(f"{name} reaches the model", helper.HEARD in said.text, str(said))


def stream_as_sdks_join_it(lab: Lab) -> Evidence:
    """SDKs join every string of a stream, and accept only objects that are chunks."""
    with asking(lab, gateway=False) as ask:
        said = ask(CHAT, "Hi", stream=True, stream_options={"include_usage": True})
        roles = "".join(at(choice, ("delta", "role")) or "" for choice in said.reply.choices)
        yield Check.equal("the role", roles, "assistant")
        if lab.environment.server.name == "mlx-lm":
            kinds = {event["object"] for event in objects_in(said.reply.events) if event}
            yield Check.equal("the usage is a chunk too", kinds, {"chat.completion.chunk"})
            whole = ask(CHAT, "Hi", logprobs=True, stream=False).reply
            stream = ask(CHAT, "Hi", logprobs=True, stream=True).reply
            yield Check("logprobs", stream.tokens == whole.tokens != [], str(stream.tokens))


def named_tool_in_a_stream(lab: Lab) -> Evidence:
    """SDKs join the names of a call's pieces."""
    choice = {"type": "function", "function": {"name": "look"}}
    with asking(lab, gateway=False, variables=lab.without("llama-cpp.tool-calls")) as ask:
        said = ask(CHAT, "Hi", tools=TOOLS, tool_choice=choice, stream=True, max_tokens=4)
    yield Check.equal("the name comes once", [name for name, _ in said.calls], ["look"])


def stop_spelt_otherwise(lab: Lab) -> Evidence:
    """The model's tokens begin before a stop string, or end after it."""
    # That fix would cut the text there too, and leave the model writing.
    with asking(lab, gateway=False, variables=lab.without("mlx-lm.tool-calls")) as ask:
        for stop, stream in product(("HALT", "re. HALT an", "llo", "more, or"), (False, True)):
            said = ask(CHAT, "Hi", stop=[stop], stream=stream)
            right = helper.GREETING.partition(stop)[0].strip()
            yield Check.equal(
                f"{stop!r}, stream={stream}", (said.text, said.finish), (right, "stop")
            )


def second_turn(lab: Lab) -> Evidence:
    """A chat goes on, on a server with its default flags."""
    with asking(lab) as ask:
        turns = [user(words(300)), {"role": "assistant", "content": "Yes."}, user("More.")]
        first = ask(CHAT, turns[:1])
        second = ask(CHAT, turns)
    yield Check("both are answered", first.reply.ok and second.reply.ok, str(second))
    yield Check("it reuses the first", (second.usage.cached or 0) > 280, str(second))


CASES = [
    *on_each("chat-history", unusual_histories),
    *on_each("joinable-streams", stream_as_sdks_join_it, ("mlx-lm", "mlx-vlm")),
    Case("llama-cpp.joinable-streams", named_tool_in_a_stream),
    Case("mlx-lm.stop-strings", stop_spelt_otherwise),
    *on_each("prefix-cache", second_turn, ("mlx-vlm",)),
]
