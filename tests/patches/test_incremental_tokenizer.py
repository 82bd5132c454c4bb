"""A next turn's tokens, found from the end of its chat, are those of the real llama-server."""

import asyncio

import pytest

from fixserve_compat.agents.scripted import templates
from fixserve_compat.llama_server.serving import serve
from fixserve_compat.workloads.requests import words
from fixserve_patches.llama_server.adapter.incremental_tokenizer import IncrementalTokenizer

SHORTCUT_WORKS = ["Qwen-Qwen3-0.6B", "openai-gpt-oss-120b"]
# It moves the system prompt to the latest turn, so every turn has to be left to the server.
SHORTCUT_FAILS = "mistralai-Mistral-Nemo-Instruct-2407"
TOOLS = [{"type": "function", "function": {"name": "read", "description": "", "parameters": {}}}]


class Reader:
    def __init__(self, server):
        self.server = server

    async def render(self, chat):
        return self.server.post("/apply-template", chat).events[0].get("prompt")

    async def tokenize(self, content, whole):
        body = {"content": content, "add_special": whole}
        return self.server.post("/tokenize", body).events[0]["tokens"]


def turns():
    for turn in range(12):
        reply = {"role": "assistant", "content": words(9), "reasoning_content": words(20, turn)}
        if turn % 3 == 2:
            yield [reply, {"role": "user", "content": words(5, turn)}]
        else:
            call = {"id": f"call{turn:05}", "function": {"name": "read", "arguments": "{}"}}
            calling = reply | {"content": "", "tool_calls": [call | {"type": "function"}]}
            yield [calling, {"role": "tool", "tool_call_id": call["id"], "content": words(7)}]


async def count_found(reader):
    messages = [{"role": "system", "content": words(1100)}, {"role": "user", "content": "Go."}]
    tokenizer, found = IncrementalTokenizer(), 0
    for added in turns():
        chat = {"messages": (messages := [*messages, *added]), "tools": TOOLS}
        right = await reader.tokenize(await reader.render(chat), whole=True)
        tokens = await tokenizer.tokens_of(chat, reader)
        assert tokens in (None, right), (len(messages), len(tokens), len(right))
        found += tokens is not None
        tokenizer.remember(chat, right)
    return found


@pytest.mark.full
@pytest.mark.parametrize("name", [*SHORTCUT_WORKS, SHORTCUT_FAILS])
def test_on_real_templates_they_are_right_or_left_to_the_server(testbed, name):
    flags = ("--jinja", "--chat-template-file", templates() / f"{name}.jinja")
    with testbed("9222", "llama-server").unpatched() as lab, serve(lab, *flags) as server:
        found = asyncio.run(count_found(Reader(server)))
    if name in SHORTCUT_WORKS:
        assert found >= 9
    else:
        assert found == 0
