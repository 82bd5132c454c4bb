"""The ways in which `field_table` sees what a field has done, on the model of `thinker`.

Each function returns a check, which takes a `Probe` and fails unless the field has had its effect.
"""

from dataclasses import dataclass

from fixserve_compat.agents.helper import (
    ANTHROPIC_TOOL,
    CHAT,
    FUNCTION,
    GREETING,
    HEARD,
    MESSAGES,
    RESPONSES,
    Asker,
)
from fixserve_compat.agents.thinker import BROOD, DECIDED, TWO_CALLS, TWO_WORDS

WIPE = {
    "name": "wipe",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
}
TOOLS = {
    CHAT: [{"type": "function", "function": each} for each in (FUNCTION, WIPE)],
    MESSAGES: [ANTHROPIC_TOOL, {"name": "wipe", "input_schema": WIPE["parameters"]}],
    RESPONSES: [{"type": "function", **each} for each in (FUNCTION, WIPE)],
}
LIMITS = {CHAT: "max_tokens", MESSAGES: "max_tokens", RESPONSES: "max_output_tokens"}
SCHEMA = {
    "type": "object",
    "properties": {"fruit": {"const": "fig"}},
    "required": ["fruit"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Probe:
    """Sends requests to one route of a server."""

    ask: Asker
    route: str

    def __call__(self, history="Hi", **fields):
        said = self.ask(self.route, history, **fields)
        assert (said.reply.status, said.reply.error) == (200, None), said
        return said

    def calling(self, history, **fields):
        """Return the names of the tools that a reply calls, both whole and as a stream."""
        fields = {"tools": TOOLS[self.route], **fields}
        whole, streamed = (self(history, stream=stream, **fields) for stream in (False, True))
        assert whole.calls == streamed.calls
        return [name for name, _ in whole.calls]

    def choices(self, **fields):
        """Return the text of a reply that can have only two words."""
        said = self(**{LIMITS[self.route]: 40, "seed": 1, "min_p": 0, **TWO_WORDS, **fields})
        return said.reasoning + said.text


def all_of(*checks):
    def check(probe):
        for each in checks:
            each(probe)

    return check


def changes_nothing(**fields):
    def check(probe):
        plain, other = probe(), probe(**fields)
        assert (other.text, other.usage.prompt) == (GREETING, plain.usage.prompt)

    return check


def is_refused(name, history="Hi", **fields):
    def check(probe):
        reply = probe.ask(probe.route, history, **fields).reply
        assert reply.status == 400, reply
        assert name in reply.error["message"]

    return check


def is_heard(history="Hi", **fields):
    """The model gets the cue of the secret."""

    def check(probe):
        assert probe(history, **fields).text == HEARD

    return check


def lengthens_the_prompt(**fields):
    def check(probe):
        assert probe(**fields).usage.prompt > probe().usage.prompt

    return check


def limits(name):
    def check(probe):
        said = probe(**{name: 2})
        assert (said.usage.generated, said.finish, said.text) == (2, "length", "")

    return check


def only_reads(**fields):
    def check(probe):
        question = f"Keep this for {probe.route}: " + "fig plum " * 40
        said = probe(question, **fields)
        assert (said.reasoning, said.text, said.usage.generated) == ("", "", 0)
        assert probe(question).usage.cached >= said.usage.prompt - 16 > 60

    return check


def streams(probe):
    said = probe(stream=True)
    assert (said.text, len(said.reply.events) > 4) == (GREETING, True)


def samples(probe):
    assert len(set(probe.choices(temperature=0).split())) == 1
    assert len(set(probe.choices(temperature=1).split())) == 2


def narrows(**fields):
    def check(probe):
        assert len(set(probe.choices(temperature=1, **fields).split())) == 1

    return check


def penalises(name):
    def check(probe):
        assert len(set(probe.choices(temperature=0, **{name: 1.5}).split())) == 2

    return check


def calls(history, names, **fields):
    def check(probe):
        assert probe.calling(history, **fields) == names

    return check


def makes_one_call(**fields):
    def check(probe):
        limit = {LIMITS[probe.route]: 60}
        assert len(probe.calling(TWO_CALLS, **limit)) > 1
        assert probe.calling(TWO_CALLS, **limit, **fields) == ["look"]

    return check


def fits_the_schema(**fields):
    def check(probe):
        assert "".join(probe(**fields).text.split()) == '{"fruit":"fig"}'

    return check


def turns_thinking_off(**fields):
    """The template then closes the thought in the prompt, which takes two more tokens."""

    def check(probe):
        said = probe(**{LIMITS[probe.route]: 1}, **fields)
        assert (said.reasoning, said.usage.prompt) == ("", probe().usage.prompt + 2)

    return check


def thinks_for(tokens, **fields):
    def check(probe):
        said = probe(BROOD, **{LIMITS[probe.route]: 1000}, **fields)
        assert (said.text, said.finish) == (DECIDED, "stop")
        assert tokens - 3 <= said.reasoning.count("lalala") <= tokens
        if probe.route != MESSAGES:  # which has no such count
            assert tokens - 4 <= said.usage.reasoning < said.usage.generated

    return check
