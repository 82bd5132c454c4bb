"""What the folder holds, by model."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from fixserve_patches.shared.disk.file_format import read_label
from fixserve_patches.shared.disk.folder import File, Folder


@dataclass(frozen=True)
class Holding:
    server: str
    model: str
    files: int
    bytes: int
    used: float


def by_model(folder: Folder) -> list[Holding]:
    """The most recently used first."""
    groups: dict[tuple[str, str], list[File]] = defaultdict(list)
    for file in folder.files()[::-1]:
        owner = ("", "(unfinished, damaged, or of a later fixserve)")
        with suppress(OSError), folder.open(file.name) as opened:
            facts = read_label(opened).facts
            owner = facts["server"], facts["model"]
        groups[owner].append(file)
    return [
        Holding(*owner, len(files), sum(file.size for file in files), files[0].used)
        for owner, files in groups.items()
    ]
