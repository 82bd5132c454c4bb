"""The differential run finds harms that hide behind a claim, on the real mlx-lm."""

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from support import install_plugin

from fixserve_compat.differential.pair import start_pair
from fixserve_compat.differential.routes import CHAT, COUNT_TOKENS, MESSAGES, RESPONSES
from fixserve_compat.differential.run import Tally
from fixserve_compat.differential.setups import SETUPS
from fixserve_compat.differential.traffic import questions

pytestmark = pytest.mark.server

SETUP = SETUPS["mlx-lm"][0]


def finishes_its_json(question):
    return "logit_bias" in question.body and not question.body["stream"]


def is_forced_call(question):
    is_forced = question.trait == "tool" and question.body["tool_choice"] != "auto"
    return is_forced and finishes_its_json(question)


def has_schema(question):
    return question.trait == "schema" and finishes_its_json(question)


def is_ordinary(question):
    return not question.trait


def is_ordinary_stream(question):
    return not question.trait and question.body["stream"]


# The harm, and the route and kind of the request that it hits, whose answer a claim covers.
HARMS = [
    ("renames a call", CHAT, is_forced_call),
    ("renames a call", MESSAGES, is_forced_call),
    ("adds an argument", CHAT, is_forced_call),
    ("drops a call", CHAT, is_forced_call),
    ("renames a key", CHAT, has_schema),
    ("puts words before JSON", CHAT, has_schema),
    ("puts words before JSON", RESPONSES, has_schema),
    ("drops streamed text", MESSAGES, is_ordinary_stream),
    ("alters streamed text", RESPONSES, is_ordinary_stream),
    ("alters all text", MESSAGES, is_ordinary),
    ("hides a streamed limit", MESSAGES, is_ordinary_stream),
    ("miscounts streamed tokens", RESPONSES, is_ordinary_stream),
    ("refuses a stream", MESSAGES, is_ordinary_stream),
    ("gives 500", MESSAGES, is_ordinary),
    ("gives 500", RESPONSES, is_ordinary),
    ("drops the system prompt", COUNT_TOKENS, is_ordinary),
]


def first_question(route, is_wanted):
    traffic = itertools.islice(questions("mlx-lm", {route: 1}, "default_model", "0"), 500)
    return next(question for question in traffic if question.body and is_wanted(question))


def verdict(pair, question):
    tally = Tally("mlx-lm", "")
    tally.add(pair, question)
    if tally.unclaimed:
        return "harm"
    return "claimed" if tally.claimed else "the same"


def test_each_harm_is_found_where_the_sound_reply_is_claimed(testbed, tmp_path):
    source = Path(__file__).with_name("harmful_plugin.py").read_text()
    harm_file = tmp_path / "harm"
    variables = install_plugin(tmp_path / "plugins", "harmful", source)
    variables["HARM_FILE"] = str(harm_file)
    setup = replace(SETUP, serve=partial(SETUP.serve, variables=variables))
    verdicts = {}
    with start_pair(testbed(), setup) as pair:
        for harm, route, is_wanted in HARMS:
            question = first_question(route, is_wanted)
            harm_file.write_text("")
            sound = verdict(pair, question)
            harm_file.write_text(harm)
            verdicts[harm, route] = (sound, verdict(pair, question))
    assert verdicts == dict.fromkeys(verdicts, ("claimed", "harm"))
