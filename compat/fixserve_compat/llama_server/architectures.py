"""Adapts llama-server to the check of architectures, on llama-cpp-python's tiny models."""

from collections.abc import Iterator
from contextlib import contextmanager

from fixserve_compat import Lab
from fixserve_compat.architectures.answers import KEPT, Step
from fixserve_compat.architectures.scenes import LONGEST_REPLY, ROUTE, Client
from fixserve_compat.architectures.subject import ColdRuns, Model
from fixserve_compat.llama_cpp.architectures import SMALL_STEP, body, context_of, with_rounding
from fixserve_compat.llama_cpp.architectures import recipes as recipes
from fixserve_compat.llama_cpp.architectures import steps as steps
from fixserve_compat.llama_server.serving import USUAL_FLAGS
from fixserve_compat.workloads.chats import Messages
from fixserve_compat.workloads.requests import require

_SLOTS = 4


@contextmanager
def serve(lab: Lab, model: Model, *flags: object, slots: int = _SLOTS) -> Iterator[Client]:
    sizes = ("-c", slots * context_of(model), "-np", slots, "-kvu")
    exact = () if model.is_own else USUAL_FLAGS
    with lab.serve("-m", model.path, *sizes, *exact, *flags, seconds=model.seconds) as server:
        # Its choices fill every slot.
        doorstop = {"n": slots, "max_tokens": 500, "ignore_eos": True}
        yield Client(server, body, blocker=doorstop, scale=model.scale)


def cold_runs(lab: Lab, model: Model, chats: list[Messages]) -> ColdRuns:
    """Return the answers of a server with one slot and no cache, as there is no library to ask."""

    def run(count: int, *flags: object) -> list[list[Step]]:
        settings = {"max_tokens": LONGEST_REPLY, "cache_prompt": False}
        with serve(lab, model, "--cache-ram", 0, *flags, slots=1) as client:
            bodies = (body(chat, KEPT) | settings for chat in chats[:count])
            return [steps(require(client.server.post(ROUTE, each))) for each in bodies]

    return with_rounding(model, run(len(chats)), lambda count: run(count, "-ub", SMALL_STEP))
