"""Anthropic's messages, as Claude Code sends them."""

from fixserve.protocol.paths import at
from fixserve_compat import Check, Evidence, Lab
from fixserve_compat.agents import helper
from fixserve_compat.agents.cases.common import asking, on_each
from fixserve_compat.agents.helper import ANTHROPIC_TOOL, MESSAGES, Asker, user
from fixserve_compat.workloads.requests import words

_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
_THINKING = {"thinking": {"type": "enabled", "budget_tokens": 150}}


def messages_of_an_agent(lab: Lab) -> Evidence:
    """An agent sends a document, counts tokens, and runs a tool loop."""
    with asking(lab) as ask:
        source = {"type": "text", "media_type": "text/plain", "data": helper.SECRET}
        said = ask(MESSAGES, [user([{"type": "document", "source": source}])])
        yield Check("a document reaches the model", helper.HEARD in said.text, str(said))
        body = {"model": ask.model, "system": words(9), "messages": [user(words(30))]}
        counted = at(ask.server.post(f"{MESSAGES}/count_tokens", body).events, (0, "input_tokens"))
        read = ask(MESSAGES, body["messages"], system=body["system"]).usage.prompt
        yield Check(
            "the count is that of the prompt", read is not None and counted == read, str(counted)
        )
        yield from _tool_loop(ask)


def _tool_loop(ask: Asker) -> Evidence:
    stopped = ask(MESSAGES, "Hi", stop_sequences=["never", "HALT"], **_THINKING)
    ending = [stopped.text, stopped.last.get("stop_reason"), stopped.last.get("stop_sequence")]
    yield Check.equal(
        "a stop sequence is reported", ending, ["Hello there.", "stop_sequence", "HALT"]
    )
    for stream in (False, True):
        said = ask(
            MESSAGES, helper.LOOK, tools=[ANTHROPIC_TOOL, _SEARCH], stream=stream, **_THINKING
        )
        seen = (said.reasoning, said.text, said.calls, said.finish)
        right = (helper.THOUGHT, "", [("look", helper.ARGUMENTS)], "tool_calls")
        yield Check.equal(f"a call, stream={stream}", seen, right)
    use = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": helper.ARGUMENTS}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "Two figs."}
    turns = [user(helper.LOOK), {"role": "assistant", "content": [use]}, user([result])]
    said = ask(MESSAGES, turns, tools=[ANTHROPIC_TOOL], stream=True, **_THINKING)
    yield Check.equal("the answer to its result", (said.text, said.finish), (helper.SEEN, "stop"))


def two_conversations(lab: Lab) -> Evidence:
    """Two conversations' system prompts differ only in the billing line."""
    line = "x-anthropic-billing-header: cc_version=2.1.358.{}; cc_entrypoint=sdk-cli;"

    def system(suffix: str) -> list[dict[str, str]]:
        return [{"type": "text", "text": text} for text in (line.format(suffix), words(300))]

    with asking(lab) as ask:
        first = ask(MESSAGES, "One", system=system("abc"))
        second = ask(MESSAGES, "Two", system=system("1f9"))
    yield Check("both are answered", first.finish == second.finish == "stop", str(second))
    yield Check.equal("the prompts are equally long", second.usage.prompt, first.usage.prompt)
    yield Check("the second reuses the first", (second.usage.cached or 0) > 280, str(second))


CASES = [
    *on_each("messages-api", messages_of_an_agent),
    *on_each("billing-line", two_conversations),
]
