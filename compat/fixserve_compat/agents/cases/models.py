"""A model's names, and the list of them."""

import time

from fixserve.protocol.paths import at, objects_in
from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.agents.cases.common import asking, on_each
from fixserve_compat.agents.helper import CHAT, Asker, helper
from fixserve_compat.agents.scripted import CONTEXT, model_in
from fixserve_compat.llama_server.serving import USUAL_FLAGS
from fixserve_compat.workloads.requests import words

_ALIAS = {"FIXSERVE_ALIAS": "claude-*"}
_SECONDS_TO_END = 8


def list_without_a_hub_cache(lab: Lab) -> Evidence:
    """The model is a local one, and nothing was ever downloaded."""
    with asking(lab, gateway=False, variables={"HF_HOME": str(lab.directory / "none")}) as ask:
        reply = ask.server.get("/v1/models")
        entries = objects_in(at(reply.events, (0, "data")))
        yield Check.equal("the size", [e.get("context_length") for e in entries[:1]], [CONTEXT])
        said = ask(CHAT, "Hi", model=at(entries, (0, "id")))
        yield Check("the listed model answers", said.reply.ok, str(said))


def _share_a_cache(ask: Asker, *names: str) -> Evidence:
    ask(CHAT, words(100))
    for name in ("default_model", "claude-sonnet", *names):
        said = ask(CHAT, f"{words(100)} {len(name)}", model=name)
        is_cached = (said.usage.cached or 0) > 80
        yield Check(f"{name[-20:]} is the loaded model", said.reply.ok and is_cached, str(said))


def one_model_by_many_names(lab: Lab) -> Evidence:
    """Requests name the model as default_model, by an alias, by its path and by a link."""
    path = model_in(lab, helper())
    link = lab.directory / "link"
    link.symlink_to(path)
    variables = _ALIAS | {"APC_ENABLED": "1", "APC_DISK_ENABLED": "0"}
    with asking(lab, gateway=False, variables=variables) as ask:
        yield from _share_a_cache(ask, path, str(link))


def names_of_a_router(lab: Lab) -> Evidence:
    """A router has one model, which a request has loaded."""
    folder = lab.directory / "models"
    folder.mkdir()
    (folder / "helper.gguf").symlink_to(model_in(lab, helper()))
    variables = _ALIAS | {"LLAMA_CACHE": str(lab.directory / "none")}
    with lab.serve("--models-dir", folder, "-c", 1024, *USUAL_FLAGS, variables=variables) as server:
        yield from _share_a_cache(Asker(server, "helper"))


def mistyped_model(lab: Lab) -> Evidence:
    """--model names a folder with no model in it."""
    try:
        with lab.serve("--model", lab.directory, ready=None) as server:
            assert server.process is not None
            deadline = time.monotonic() + _SECONDS_TO_END
            while server.process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
            status = server.process.poll()
    except RuntimeError:  # it has ended before it listened
        status = 1
    holds = bool(status) and "config.json" in lab.log()
    yield Check("the server ends with the cause", holds, f"status {status}: {lab.log()[-200:]}")


CASES = [
    *on_each("model-list", list_without_a_hub_cache),
    *on_each("model-names", one_model_by_many_names, ("mlx-lm", "mlx-vlm")),
    Case("llama-server.model-names", names_of_a_router),
    Case("mlx-lm.failed-start", mistyped_model),
]
