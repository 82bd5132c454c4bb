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
_SECONDS_TO_BEGIN = 2.6
_QUIET_SECONDS = 0.4
_OWN_CACHE_IN_MEMORY = {"APC_ENABLED": "1", "APC_DISK_ENABLED": "0"}
_cold_replies: dict[str, Reply] = {}


class Turn(NamedTuple):
    """A reply, and how many tokens of its prompt the server computed."""

    reply: Reply
    computed: int


@dataclass
class Served:
    """A running server of any kind. `model` is the name that requests give, if they need one."""

    lab: Lab
    server: LiveServer
    model: str = ""

    def body(self, messages: Messages, **fields: Any) -> dict[str, Any]:
        """Return the body of a short greedy chat request."""
        body = {"messages": messages, "max_tokens": 8, **llama_server.GREEDY_WORDS}
        # Logprobs show a wrong state sooner than text. llama-cpp-python would keep all logits.
        if self.lab.environment.server.name != "llama-cpp":
            body["logprobs"] = True
        if self.model:
            body["model"] = self.model
        return body | fields

    def ask(self, messages: Messages, **fields: Any) -> Reply:
        return self.server.post("/v1/chat/completions", self.body(messages, **fields))

    def turn(self, messages: Messages, **fields: Any) -> Turn:
        """Send a chat, and count the tokens that it computes."""
        if self.lab.environment.server.name != "llama-server":
            reply = self.ask(messages, **fields)
            return Turn(reply, computed_tokens(reply))
        # The server's own count includes what the gateway has it prefill beforehand.
        before = llama_server.computed_so_far(self.server, self.model)
        reply = self.ask(messages, **fields)
        return Turn(reply, llama_server.computed_so_far(self.server, self.model) - before)


def model_of(lab: Lab, kind: str) -> str:
    """Return the path of a tiny model for the lab's server. The kind "gemma" reads images."""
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
    """Start the lab's server, and end it by SIGKILL.

    With `gateway`, the launch command's own defaults hold.
    """
    name = lab.environment.server.name
    own = disk_variables(lab)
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
        yield Served(lab, server, model if name == "mlx-vlm" else "")


def cold_replies(lab: Lab, model: str, chats: list[Messages], **options: Any) -> list[Reply]:
    """Return the replies of an unpatched server that reuses no cache."""
    name = lab.environment.server.name
    version = lab.environment.version
    keys = [repr((name, version, model, chat)) for chat in chats]
    if not all(key in _cold_replies for key in keys):
        replies: list[Reply] = []
        if version == "0.30.7":  # It has no flag against its cache, so each chat gets a server.
            for chat in chats:
                replies += _ask_unpatched(lab, model, [chat], **options)
        else:
            flags = ("--prompt-cache-size", 0) if name == "mlx-lm" else ()
            replies = _ask_unpatched(lab, model, chats, *flags, **options)
        _cold_replies.update(zip(keys, replies, strict=True))
    return [_cold_replies[key] for key in keys]


def _ask_unpatched(
    lab: Lab, model: str, chats: list[Messages], *flags: object, **options: Any
) -> list[Reply]:
    name = lab.environment.server.name
    fields: dict[str, Any] = {"cache_prompt": False} if name == "llama-server" else {}
    variables = {"FIXSERVE_DISABLE": "*", "APC_ENABLED": "0"}
    replies = []
    with serve(lab, model, *flags, variables=variables, **options) as served:
        for chat in chats:
            if name == "llama-cpp":  # It keeps its last prompt.
                served.server.complete("Unrelated", max_tokens=1)
            replies.append(require(served.ask(chat, **fields)))
    return replies


def files_in(folder: Path) -> dict[str, int]:
    """Return the size of each file in a folder, by its name."""
    found = {}
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):
            found[file.name] = file.stat().st_size
    return found


def let_it_write(lab: Lab) -> None:
    """Leave a server idle until its cache folder has stopped changing."""
    if not lab.patched:  # An unpatched server writes nothing.
        return
    deadline = time.monotonic() + WRITING_SECONDS
    time.sleep(_SECONDS_TO_BEGIN)
    before = None
    while time.monotonic() < deadline:
        files = files_in(folder_of(lab))
        if files == before and not any("unfinished" in name for name in files):
            return
        before = files
        time.sleep(_QUIET_SECONDS)
