"""Tool calls: the slips that models make, and the choices and schemas that bind them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fixserve.protocol.paths import at
from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.agents import slips, tool_choices
from fixserve_compat.agents.cases.common import asking, on_each
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker
from fixserve_compat.agents.scripted import QWEN


@contextmanager
def _asking(lab: Lab, model: Path, **options: Any) -> Iterator[tuple[Asker, list[str]]]:
    """Start a server without the gateway, and yield it with the routes that it has itself."""
    has_all = lab.environment.server.name in ("mlx-vlm", "llama-server")
    with asking(lab, model=model, gateway=False, **options) as ask:
        yield ask, [CHAT, MESSAGES, RESPONSES] if has_all else [CHAT]


def what_models_write(lab: Lab) -> Evidence:
    """The model writes slips, prose and cut calls, under the real templates of four families."""
    for template in slips.SLIPS:
        with _asking(lab, slips.slipping_model(template)) as (ask, routes):
            # mlx-vlm 0.6 takes a second for each prompt, and its responses do not report a limit.
            is_brief = template != QWEN or lab.environment.version.startswith("0.6.")
            for route in [CHAT] if is_brief else routes:
                yield from slips.judge_slips(ask, lab.environment, template, route)


def disobedient_model(lab: Lab) -> Evidence:
    """The model would talk, call another tool, call twice, or use a value that the schema lacks."""
    with _asking(lab, tool_choices.disobedient_model()) as (ask, routes):
        for route in routes:
            yield from tool_choices.judge_choices(ask, route)
        if lab.environment.server.name == "mlx-lm":
            yield from tool_choices.judge_formats(ask)
            yield from tool_choices.judge_formats(ask, seed=1, stream=True)  # on the single path


def twins_in_a_set(lab: Lab) -> Evidence:
    """A strict tool's list has uniqueItems, and the model repeats one."""
    # On llama-server, that fix would ask the model again.
    off = lab.without("llama-server.constraints")
    with asking(lab, model=tool_choices.disobedient_model(), variables=off) as ask:
        for stream in (False, True):
            tools = slips.tools_for(CHAT, tool_choices.UNIQUE, strict=True)
            said = ask(CHAT, tool_choices.TWINS, tools=tools, stream=stream, max_tokens=100)
            is_refused = at(said.reply.error, ("code",)) == "schema_violation"
            yield Check(
                f"an error in its place, stream={stream}", is_refused and not said.calls, str(said)
            )


CASES: list[Case] = [
    *on_each("tool-calls", what_models_write),
    *on_each("constraints", disobedient_model),
    *on_each("schema-check", twins_in_a_set),
]
