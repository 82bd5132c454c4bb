"""Real chat templates, rendered as the Python servers render them."""

import json
import re
from functools import cache

import jinja2.sandbox

from fixserve_compat.agents.scripted import templates
from fixserve_patches.shared.thinking.controls import QUESTION, learn_controls
from fixserve_patches.shared.tool_calls.markup import learn_markup


def source_of(name):
    return (templates() / f"{name}.jinja").read_text()


def _refuse(message):
    raise ValueError(message)


@cache
def _compiled(name):
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    return environment.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source_of(name)))


def renderer(name, **variables):
    """Return a function that renders a history, or gives None if the template refuses it."""
    template = _compiled(name)
    usual = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_generation_prompt": True,
        "raise_exception": _refuse,
        "strftime_now": lambda _: "today",
        **variables,
    }

    def render(messages, tools=None, **own):
        try:
            return template.render(messages=messages, tools=tools, **{**usual, **own})
        except Exception:
            return None

    return render


@cache
def controls_of(name):
    """Return the variables with which a template's thinking is controlled."""
    render = renderer(name)
    return learn_controls(lambda variables: render(QUESTION, **variables), source_of(name))


@cache
def markup_of(name):
    """Return how the model of a template marks its reasoning and its calls."""
    return learn_markup(renderer(name), source_of(name))
