"""A budget that holds what the bare server takes costs no cache hit, and a tighter one holds."""

from typing import NamedTuple

from fixserve_compat.mlx_lm.inside.peak import read_peak, report_peak
from fixserve_compat.storage.serving import model_of, serve
from fixserve_compat.workloads import require, words

# A seed takes mlx-lm's single path. mlx-vlm has one path, and with no blocks keeps whole states.
PATHS = {
    "mlx-lm-batch": ("mlx-lm", {}, {}),
    "mlx-lm-single": ("mlx-lm", {"seed": 1}, {}),
    "mlx-vlm-blocks": ("mlx-vlm", {}, {}),
    "mlx-vlm-states": ("mlx-vlm", {}, {"APC_LAYER_MAJOR_MEMORY_MIN_TOKENS": "16"}),
}
# Each names the chat of each turn. Chat C is a short request on the side.
SESSIONS = {"one chat": "AAA", "two chats": "ABCABBA"}


class Session(NamedTuple):
    texts: list
    from_memory: list
    peak: int


def play(lab, path, turns, *, size=500, kind="wide", budget=None, disk=False):
    _, fields, variables = PATHS[path]
    variables = variables | ({"FIXSERVE_MEMORY_BYTES": str(budget)} if budget else {})
    variables |= {} if disk else {"FIXSERVE_DISK_CACHE_BYTES": "0"}
    peak_file = lab.directory / "peak"
    prepare = (report_peak, str(peak_file))
    chats, texts, from_memory = {}, [], []
    with serve(lab, model_of(lab, kind), variables=variables, prepare=prepare) as served:
        for number, name in enumerate(turns):
            system = f"{name} {words(10 if name == 'C' else size, ord(name))}"
            chat = chats.setdefault(name, [{"role": "system", "content": system}])
            chat.append({"role": "user", "content": words(20, number)})
            reply = require(served.ask(chat, max_tokens=4, **fields))
            chat.append({"role": "assistant", "content": reply.text})
            texts.append(reply.text)
            is_from_disk = lab.patched and source_of_latest(served.server) == "disk"
            from_memory.append(0 if is_from_disk else reply.cached_tokens or 0)
        return Session(texts, from_memory, read_peak(peak_file))


def source_of_latest(server):
    requests = server.get("/fixserve/status").events[0]["requests"]
    return max(requests["running"] + requests["recent"], key=lambda each: each["number"])["source"]
