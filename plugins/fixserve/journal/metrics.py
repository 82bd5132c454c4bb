"""Renders `fixserve.status()` in Prometheus's text format.

No library does it, because code inside a server may need only pluggy, wrapt and packaging.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SIZES = {
    "checkpoint_bytes": "Checkpoint memory and budget.",
    "disk_bytes": "Prompt caches on disk, and their budget.",
    "memory_bytes": "Weights, requests and caches, and their budget.",
}
_ACTIVE = ("on", "untested")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def render(status: Mapping[str, Any]) -> str:
    fixes = [fix for server in status["servers"] for fix in server["fixes"]]
    active = [({"fix": fix["id"]}, 1 if fix["state"] in _ACTIVE else 0) for fix in fixes]
    actions = [
        ({"fix": fix["id"], "action": action}, count)
        for fix in fixes
        for action, count in fix["events"].items()
    ]
    tokens = [({"source": source}, count) for source, count in status["prompt_tokens"].items()]
    saved = [({"source": source}, count) for source, count in status["saved"]["by_source"].items()]
    lines = [
        *_family("fixserve_fix_active", "gauge", "Whether a fix is applied.", active),
        *_family("fixserve_events_total", "counter", "How often a fix acted.", actions),
        *_family("fixserve_prompt_tokens_total", "counter", "Prompt tokens by source.", tokens),
        *_family("fixserve_saved_tokens_total", "counter", "Prompt tokens saved by a fix.", saved),
    ]
    for name, description in _SIZES.items():
        sizes = (({"kind": kind}, size) for kind, size in status[name].items())
        lines += _family(f"fixserve_{name}", "gauge", description, sizes)
    return "\n".join(lines) + "\n"


def _family(
    name: str, kind: str, description: str, samples: Iterable[tuple[dict[str, str], int]]
) -> Iterator[str]:
    """Yield the lines of one metric. Each sample is its labels and its value."""
    yield f"# HELP {name} {description}"
    yield f"# TYPE {name} {kind}"
    for labels, value in samples:
        text = ",".join(f'{key}="{label.translate(_ESCAPES)}"' for key, label in labels.items())
        yield f"{name}{{{text}}} {value}"
