"""Cases in which a request asks for several choices, or for a model that comes with code."""

from functools import partial

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_lm.serving import serve
from fixserve_compat.workloads.choices import gives_n_choices
from fixserve_compat.workloads.requests import still_serves
from fixserve_compat.workloads.untrusted import has_run, not_run, with_code

_LLAMA = "from mlx_lm.models.llama import Model, ModelArgs\n"


def several_choices(lab: Lab) -> Evidence:
    """Chats ask for `n` choices, streamed and not."""
    with serve(lab, gateway=True) as server:
        chat = [{"role": "user", "content": "Hi"}]
        yield from gives_n_choices(partial(server.chat, chat))


def model_with_code(lab: Lab) -> Evidence:
    """A request names a folder whose config has a `model_file`, as its model or its draft."""
    dense = tiny_model(lab, "dense")
    change = {"model_file": "own.py"}
    own = with_code(dense, lab.directory / "own", "config.json", change, _LLAMA)
    foreign = with_code(dense, lab.directory / "foreign", "config.json", change, _LLAMA)
    # Later releases want the flag even for the command line's model.
    is_older = lab.environment.version < "0.32"
    with lab.serve("--model", own if is_older else dense) as server:
        for name in ("model", "draft_model"):
            reply = server.complete("Hi", max_tokens=1, **{name: str(foreign)})
            yield from not_run(name, foreign, reply)
        yield from still_serves(server)
        yield Check.equal("the command line's model runs its code", has_run(own), is_older)
    with serve(lab, "--trust-remote-code") as server:
        reply = server.complete("Hi", max_tokens=1, model=str(foreign))
        yield Check("with the flag it is served", reply.ok and has_run(foreign), str(reply))


CASES = [Case("mlx-lm.choices", several_choices), Case("mlx-lm.untrusted-code", model_with_code)]
