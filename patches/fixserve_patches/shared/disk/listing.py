"""Lists what the folder holds, by model."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from fixserve_patches.shared.disk.file_format import read_label
from fixserve_patches.shared.disk.folder import File, Folder


@dataclass(frozen=True)
class Holding:
    """The files of one model. `used` is the time when the latest of them was last used."""

    server: str
    model: str
    files: int
    bytes: int
    used: float


def by_model(folder: Folder) -> list[Holding]:
    """Return what the folder holds of each model, the most recently used first."""
    groups: dict[tuple[str, str], list[File]] = defaultdict(list)
    for file in reversed(folder.files()):
        owner = ("", "(unfinished, damaged, or of a later fixserve)")
        with suppress(OSError), folder.open(file.name) as opened:
            facts = read_label(opened).facts
            owner = (facts["server"], facts["model"])
        groups[owner].append(file)
    return [
        Holding(server, model, len(files), sum(file.size for file in files), files[0].used)
        for (server, model), files in groups.items()
    ]
