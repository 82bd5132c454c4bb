"""Starts any of the four servers on a tiny model, with a disk cache that outlives it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fixserve_compat import Lab, LiveServer, Reply
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_vlm import serving as mlx_vlm
from fixserve_compat.workloads.chats import Messages, computed_tokens
from fixserve_compat.workloads.requests import require

# The promise is that an idle server has written a small state by then.
WRITING_SECONDS = 10
_SECONDS_TO_BEGIN, _QUIET_SECONDS = 2.6, 0.4
_OWN_CACHE_IN_MEMORY = {"APC_ENABLED": "1", "APC_DISK_ENABLED": "0"}
_cold_replies: dict[str, Reply] = {}


class Turn(NamedTuple):
    reply: Reply
    computed: int


@dataclass
class Served:
    """`model` is the name that its requests give, if they need one."""

    lab: Lab
    server: LiveServer
    model: str = ""

    def body(self, messages: Messages, **fields: Any) -> dict[str, Any]:
        """Scores show a wrong state sooner than text. llama-cpp-python would keep them all."""
        body = {"messages": messages, "max_tokens": 8, **llama_server.GREEDY_WORDS}
        body |= {"logprobs": True} if self.lab.environment.server.name != "llama-cpp" else {}
        return body | ({"model": self.model} if self.model else {}) | fields

    def ask(self, messages: Messages, **fields: Any) -> Reply:
        return self.server.post("/v1/chat/completions", self.body(messages, **fields))

    def turn(self, messages: Messages, **fields: Any) -> Turn:
        """llama-server's count takes in what the gateway has it read beforehand."""
        if self.lab.environment.server.name != "llama-server":
            return Turn(reply := self.ask(messages, **fields), computed_tokens(reply))
        before = llama_server.computed_so_far(self.server, self.model)
        reply = self.ask(messages, **fields)
        return Turn(reply, llama_server.computed_so_far(self.server, self.model) - before)


def model_of(lab: Lab, kind: str) -> str:
    """ "gemma" is the one that reads images."""
    if lab.environment.server.name.startswith("llama"):
        return llama_cpp.tiny_gguf(kind)
    return mlx_vlm.tiny_gemma(lab) if kind == "gemma" else tiny_model(lab, kind)


def folder_of(lab: Lab) -> Path:
    return lab.directory / "cache" / "prompts"


def disk_variables(lab: Lab) -> dict[str, str]:
    return {"FIXSERVE_CACHE_DIR": str(folder_of(lab).parent), "FIXSERVE_DISK_CACHE_BYTES": "2GB"}


@contextmanager
def serve(
    lab: Lab,
    model: str,
    *flags: object,
    context: int = 4096,
    variables: Mapping[str, str] | None = None,
    **options: Any,
) -> Iterator[Served]:
    """It ends by SIGKILL. With `gateway`, the launch command's own defaults hold."""
    name, own = lab.environment.server.name, disk_variables(lab)
    if options.get("gateway"):
        del own["FIXSERVE_DISK_CACHE_BYTES"]
    elif name == "mlx-vlm":
        own |= _OWN_CACHE_IN_MEMORY
    options["variables"] = {**own, **(variables or {})}
    started: AbstractContextManager[LiveServer]
    match name:
        case "mlx-vlm":
            started = mlx_vlm.serve(lab, *flags, model=model, **options)
        case "llama-cpp":
            started = llama_cpp.serve(lab, "--n_ctx", context, *flags, model=model, **options)
        case "llama-server":
            usual = ("-c", context, "--metrics", *llama_server.USUAL_FLAGS)
            started = lab.serve("-m", model, *usual, *flags, **options)
        case _:
            started = lab.serve("--model", model, *flags, **options)
    with started as server:
        yield Served(lab, server, model * (name == "mlx-vlm"))


def cold_replies(lab: Lab, model: str, chats: list[Messages], **options: Any) -> list[Reply]:
    """What a server with no fix and no cache says."""
    name = lab.environment.server.name
    keys = [repr((name, lab.environment.version, model, chat)) for chat in chats]
    if not _cold_replies.keys() >= {*keys}:
        is_old = lab.environment.version == "0.30.7"  # which has no such flag
        flags = ("--prompt-cache-size", 0) if name == "mlx-lm" and not is_old else ()
        fields: dict[str, Any] = {"cache_prompt": False} if name == "llama-server" else {}
        off = {"FIXSERVE_DISABLE": "*", "APC_ENABLED": "0"}
        asked = [*zip(keys, chats, strict=True)]
        for group in [[each] for each in asked] if is_old else [asked]:
            with serve(lab, model, *flags, variables=off, **options) as cold:
                for key, chat in group:
                    if name == "llama-cpp":  # it keeps its last prompt
                        cold.server.complete("Unrelated", max_tokens=1)
                    _cold_replies[key] = require(cold.ask(chat, **fields))
    return [_cold_replies[key] for key in keys]


def files_in(folder: Path) -> dict[str, int]:
    found = {}
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):
            found[file.name] = file.stat().st_size
    return found


def let_it_write(lab: Lab) -> None:
    """Leaves a server idle until its folder has settled. One with no such fix makes none."""
    deadline, before = time.monotonic() + WRITING_SECONDS, None
    time.sleep(_SECONDS_TO_BEGIN if lab.patched else 0)
    while lab.patched and time.monotonic() < deadline:
        if (now := files_in(folder_of(lab))) == before and "unfinished" not in str(now):
            return
        before = now
        time.sleep(_QUIET_SECONDS)
