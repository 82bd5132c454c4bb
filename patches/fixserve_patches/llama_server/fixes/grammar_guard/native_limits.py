"""The limits that are llama-server's own, on what it hands to native parsers unchecked."""

import re
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from fixserve import refusal
from fixserve.protocol.paths import at, objects_in
from fixserve_patches.llama_server.adapter import version
from fixserve_patches.shared.grammar.schema_limits import MAX_DEPTH

MAX_TOOLS = 2000
MAX_TRIGGERS = 64
MAX_TRIGGER_LENGTH = 500
MAX_TRIGGER_LOOPS = 3

_WORD = 1
_TOKEN = 0
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)
_LOOP = re.compile(r"[*+{]|(?<![*+}(])\?")
_LOOP_OVER_A_LOOP_OR_GROUP = re.compile(r"[)*+?}][*+{]|\{[0-9,]*[0-9]{4}")
_NO_LLGUIDANCE = b"(cmake -DLLAMA_LLGUIDANCE=ON) is not enabled"


def max_schema_depth(build: str) -> int:
    """Return how deep a schema may be for this build. Later ones have a limit of their own.

    A thread has 512 KiB of stack on macOS. With that, build 9222 overflows before 300 levels.
    """
    return 200 if sys.platform == "darwin" and version.is_numbered(build) else MAX_DEPTH


def check_native_fields(fix_id: str, body: Mapping[str, Any]) -> None:
    """Refuse tools and triggers that could overflow the server's stack, or hang it."""
    tools = objects_in(body.get("tools"))
    if len(tools) > MAX_TOOLS:
        raise refusal(fix_id, "tools", f"There are over {MAX_TOOLS:,} tools. Send fewer.")
    triggers = body.get("grammar_triggers")
    if isinstance(triggers, dict):  # the server reads its values as a list
        triggers = list(triggers.values())
    if isinstance(triggers, list) and not _are_plain(triggers):
        message = (
            f"grammar_triggers takes up to {MAX_TRIGGERS} of {MAX_TRIGGER_LENGTH} characters, each "
            f"with up to {MAX_TRIGGER_LOOPS} repetitions and none of a group. Simplify them."
        )
        raise refusal(fix_id, "grammar_triggers", message, code="invalid_grammar")


def _are_plain(triggers: list[Any]) -> bool:
    """Return whether C++'s regular expressions, which recurse and backtrack, can take them."""
    if len(triggers) > MAX_TRIGGERS:
        return False
    for trigger in triggers:
        value = str(at(trigger, ("value",)))
        kind = at(trigger, ("type",))
        if len(value) > MAX_TRIGGER_LENGTH or kind not in range(4):
            return False
        if kind in (_WORD, _TOKEN):
            continue
        shape = _ESCAPE_OR_CLASS.sub("a", value)
        if len(_LOOP.findall(shape)) > MAX_TRIGGER_LOOPS:
            return False
        if _LOOP_OVER_A_LOOP_OR_GROUP.search(shape):
            return False
    return True


@cache
def lacks_llguidance(binary: str) -> bool:
    """Return whether the server was built without llguidance. Older builds then abort on Lark.

    It does not tell, but its message for that case is in the program or in its common library.
    """
    program = Path(binary).resolve()
    folders = (program.parent, program.parent.parent / "lib")
    libraries = {path.resolve() for folder in folders for path in folder.glob("libllama-common*")}
    return any(_NO_LLGUIDANCE in path.read_bytes() for path in (*libraries, program))
