"""Makes copies of a model that come with code. The code only leaves a mark that it ran."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fixserve_compat import Check, Reply

_MARK = "import pathlib\npathlib.Path({mark!r}).touch()\n"


def with_code(model: str, folder: Path, file: str, changes: dict[str, Any], code: str = "") -> Path:
    """Copy a model to `folder`, and add the module `own`, which `changes` to its `file` name."""
    folder.mkdir()
    for path in Path(model).iterdir():
        if path.name != file:
            (folder / path.name).symlink_to(path)
    settings = json.loads(Path(model, file).read_bytes())
    (folder / file).write_text(json.dumps(settings | changes))
    (folder / "own.py").write_text(_MARK.format(mark=str(folder / "ran")) + code)
    return folder


def has_run(folder: Path) -> bool:
    return (folder / "ran").exists()


def not_run(what: str, folder: Path, reply: Reply) -> Iterator[Check]:
    yield Check(f"{what}: its code does not run", not has_run(folder), str(reply))
    yield Check(f"{what}: it is refused", (reply.status or 0) >= 400, str(reply))
