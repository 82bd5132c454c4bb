"""The cache files of one model, found by the tokens of a prompt.

A file's name is all the index there is: its model, its kind, the stretch of tokens that it stands
for, and the digests of all tokens up to the start and the end of that stretch.
"""

import hashlib
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from fixserve import record
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import common_length, length, stretch
from fixserve_patches.shared.disk import file_format
from fixserve_patches.shared.disk.allowance import WriteAllowance
from fixserve_patches.shared.disk.file_format import Label
from fixserve_patches.shared.disk.folder import Folder
from fixserve_patches.shared.disk.identity import digest
from fixserve_patches.shared.disk.label_cache import LabelCache
from fixserve_patches.shared.disk.read_cost import ReadCost

# Rows of full attention, the rest of a state, or all that a slot of llama-server holds.
Kind = Literal["rows", "checkpoint", "slot"]
SHORTEST = 64
_SUFFIX = f".v{file_format.VERSION}"
_NAME = re.compile(rf"\w+-([a-z]+)-([0-9]{{1,9}})-([0-9]{{1,9}})-(\w+)-(\w+)\{_SUFFIX}")


class Match(NamedTuple):
    """A file for the tokens from `start` to `end`. A prompt shares them up to `shared`."""

    name: str
    start: int
    end: int
    shared: int


@dataclass(frozen=True)
class CacheFiles:
    """`about` names the server and the model for people."""

    folder: Folder
    identity: str
    fix_id: str
    about: Mapping[str, str]
    allowance: WriteAllowance
    read_cost: ReadCost = field(default_factory=ReadCost)
    labels: LabelCache = field(default_factory=LabelCache)

    def variant(self, salt: object) -> "CacheFiles":
        """For the same model's states of another kind, such as quantised ones."""
        return replace(self, identity=digest(self.identity, salt)) if salt else self

    def names(self) -> list[str]:
        return self.folder.names(self.identity)

    def matches(self, prompt: bytes, kind: Kind) -> list[Match]:
        """Those whose stretch begins on this prompt."""
        names = self.names()
        self.labels.keep_only(names)
        parsed = (m for name in names if (m := _NAME.fullmatch(name)) and m[1] == kind)
        files = [(m[0], int(m[2]), int(m[3]), m[4], m[5]) for m in parsed]
        digests, found = _digests(prompt, (at for file in files for at in file[1:3])), []
        for name, start, end, before, after in files:
            if digests.get(end) == after:
                found.append(Match(name, start, end, end))
            elif digests.get(start) == before and (label := self.label(name)):
                shared = common_length(label.tokens, stretch(prompt, start, end))
                found.append(Match(name, start, end, start + shared))
        return found

    def label(self, name: str) -> Label | None:
        if (label := self.labels.get(name)) is not None:
            return label
        try:
            with self.folder.open(name) as file:
                label = _own_label(file, name)
        except OSError as error:
            self.drop(name, error)
            return None
        self.labels.add(name, label)
        return label

    def read(self, name: str) -> bytes:
        with self._reading(name) as (file, label):
            return file_format.read_state(file, label)

    def check(self, name: str) -> None:
        with self._reading(name) as (file, label):
            file_format.check_state(file, label)

    def drop(self, name: str, error: OSError) -> None:
        self.folder.remove(name)
        why = error.strerror or error
        record(self.fix_id, "retried", f"passed over a cache file: {why}", once=True)

    def is_worth_reading(self, names: Sequence[str], tokens_saved: int) -> bool:
        labels = [label for name in names if (label := self.label(name))]
        if tokens_saved <= NEAR or not labels:
            return False
        size = sum(label.state_bytes for label in labels)
        return self.read_cost.favours_reading(
            size, tokens_saved, labels[-1].facts["seconds_per_token"]
        )

    def publish(
        self, path: Path, checksum: int, kind: Kind, tokens: bytes, start: int, **facts: object
    ) -> str:
        """Label a new file that holds a state with this checksum, and return its name."""
        digests = _digests(tokens, (start, end := length(tokens)))
        name = f"{self.identity}-{kind}-{start}-{end}-{digests[start]}-{digests[end]}{_SUFFIX}"
        facts |= {"name": name, "seconds_per_token": self.read_cost.seconds_per_token, **self.about}
        with path.open("r+b") as file:
            self.allowance.spend(
                file_format.append_label(file, checksum, stretch(tokens, start, end), facts)
            )
        self.folder.publish(path, name)
        self.labels.discard(name)
        return name

    @contextmanager
    def _reading(self, name: str) -> Iterator[tuple[BinaryIO, Label]]:
        began = time.monotonic()
        try:
            with self.folder.open(name) as file:
                yield file, (label := _own_label(file, name))
        except OSError as error:
            self.drop(name, error)
            raise
        self.read_cost.reading.note(label.state_bytes, time.monotonic() - began)


def _own_label(file: BinaryIO, name: str) -> Label:
    if (label := file_format.read_label(file)).facts.get("name") != name:
        raise file_format.DamagedFileError("it was written under another name")
    return label


def _digests(tokens: bytes, positions: Iterable[int]) -> dict[int, str]:
    """Of the tokens before each position that they reach."""
    running, done, found = hashlib.sha256(), 0, {}
    for position in sorted(at for at in set(positions) if at <= length(tokens)):
        running.update(stretch(tokens, done, position))
        found[position], done = running.hexdigest()[:32], position
    return found
