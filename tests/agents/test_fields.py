"""Each field of each API is obeyed, or refused with its name, on every server."""

import typing

import anthropic.types
import openai.types.chat.completion_create_params as chat
import openai.types.responses.response_create_params as responses
import pytest
from field_checks import Probe
from field_table import PAGE, ROWS, updated
from openai.types.responses import ResponseTextConfigParam
from openai.types.shared_params import Reasoning
from support import EVERY_SERVER

from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker
from fixserve_compat.agents.thinker import thinker

FOR_LOGPROBS = {"mlx-vlm": ("--top-logprobs-k", 3), "llama-cpp": ("--logits_all", "true")}


def _names(*kinds, within=""):
    return {within + name for kind in kinds for name in kind.__annotations__}


OFFICIAL = {
    CHAT: _names(chat.CompletionCreateParamsStreaming),
    MESSAGES: _names(anthropic.types.message_create_params.MessageCreateParamsStreaming)
    | _names(*typing.get_args(anthropic.types.ThinkingConfigParam), within="thinking.")
    | _names(anthropic.types.OutputConfigParam, within="output_config."),
    RESPONSES: _names(responses.ResponseCreateParamsStreaming)
    | _names(Reasoning, within="reasoning.")
    | _names(ResponseTextConfigParam, within="text."),
}


@pytest.mark.parametrize("route", ROWS)
def test_the_table_has_each_field_of_the_official_clients(route):
    in_the_table = {name for row in ROWS[route] for name in row.fields.split()}
    assert len(OFFICIAL[route]) > 20
    assert OFFICIAL[route] - in_the_table == set()


def test_the_docs_show_the_table():
    assert PAGE.read_text() == updated(PAGE.read_text()), "run `python tests/field_table.py`"


@pytest.mark.full
@pytest.mark.parametrize("route", ROWS)
@pytest.mark.parametrize("server", EVERY_SERVER)
def test_each_field_has_its_effect(running, server, route):
    live = running(server, thinker(), *FOR_LOGPROBS.get(server, ()))
    ask = Asker(live, str(thinker() / "mlx")) if server == "mlx-vlm" else Asker(live)
    faults = {}
    for row in ROWS[route]:
        try:
            row.check(Probe(ask, route))
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            faults[row.fields] = repr(error)
    assert not faults, "\n".join(f"{fields}: {fault}" for fields, fault in faults.items())
