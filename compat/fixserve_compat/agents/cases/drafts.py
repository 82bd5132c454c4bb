"""A model writes a file again that its prompt has."""

from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.copier import FILE, REQUEST_TO_COPY, copier, padded
from fixserve_compat.agents.helper import CHAT, Said
from fixserve_compat.harness import passes
from fixserve_compat.mlx_lm.serving import PATHS

# A large model's pass costs about the same for one token as for a few.
_SECONDS_A_PASS = 0.04


def _checks(label: str, said: Said, count: int) -> Evidence:
    tokens = said.usage.generated or 0
    yield Check(f"{label}: the copy is exact", said.text.endswith(FILE), str(said))
    yield Check(f"{label}: it takes half the passes", 2 * count <= tokens, f"{count} for {tokens}")


def _logged_copies(lab: Lab, prepare: tuple[Any, ...], ways: dict[str, Any]) -> Evidence:
    with asking(lab, model=copier(), gateway=False, prepare=prepare) as ask:
        for label, fields in ways.items():
            before = len(passes.passes_in(lab.log()))
            said = ask(CHAT, REQUEST_TO_COPY, max_tokens=1000, **fields)
            yield from _checks(label, said, len(passes.passes_in(lab.log())) - before)


def copy_on_mlx_lm(lab: Lab) -> Evidence:
    """The model copies on each of the server's paths. Each pass is made to take 40 ms longer."""
    return _logged_copies(lab, (passes.inject, passes.DENSE, _SECONDS_A_PASS), PATHS)


def copy_on_llama_cpp(lab: Lab) -> Evidence:
    """The model copies twice. Each pass is made to take 40 ms longer."""
    ways: dict[str, Any] = {"cold": {}, "from the cache": {}}
    return _logged_copies(lab, (passes.inject_into_llama_cpp, _SECONDS_A_PASS), ways)


def copy_on_llama_server(lab: Lab) -> Evidence:
    """The model copies. Its file is padded, since only a large model gets drafts."""
    with asking(lab, model=padded(copier(), lab.directory)) as ask:
        said = ask(CHAT, REQUEST_TO_COPY, max_tokens=1000)
    timings = said.last["timings"]
    yield from _checks("cold", said, timings["predicted_n"] - timings.get("draft_n_accepted", 0))


CASES = [
    Case("mlx-lm.prompt-drafts", copy_on_mlx_lm, injected=True, versions=">=0.31.2"),
    Case("llama-cpp.prompt-drafts", copy_on_llama_cpp, injected=True),
    Case("llama-server.prompt-drafts", copy_on_llama_server, versions=">=1!1.0.0"),
]
