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

# A file holds rows of full attention, the rest of a state, or all of a slot of llama-server.
Kind = Literal["rows", "checkpoint", "slot"]
# A state of fewer tokens is not saved.
SHORTEST = 64
_SUFFIX = f".v{file_format.VERSION}"
_NAME = re.compile(rf"\w+-([a-z]+)-([0-9]{{1,9}})-([0-9]{{1,9}})-(\w+)-(\w+)\{_SUFFIX}")


class Match(NamedTuple):
    """A file for the tokens from `start` to `end`. A prompt shares them up to `shared`."""

    name: str
    start: int
    end: int
    shared: int


class _Name(NamedTuple):
    """A file's name, with the digests of all tokens up to its stretch's start and up to its end."""

    text: str
    start: int
    end: int
    start_digest: str
    end_digest: str


@dataclass(frozen=True)
class CacheFiles:
    """The files of one `identity` in a folder. `about` names the server and model for people."""

    folder: Folder
    identity: str
    fix_id: str
    about: Mapping[str, str]
    allowance: WriteAllowance
    read_cost: ReadCost = field(default_factory=ReadCost)
    labels: LabelCache = field(default_factory=LabelCache)

    def variant(self, salt: object) -> "CacheFiles":
        """Return the files for the same model's states of another kind, such as quantised ones."""
        return replace(self, identity=digest(self.identity, salt)) if salt else self

    def names(self) -> list[str]:
        """Return the names of all these files."""
        return self.folder.names(self.identity)

    def matches(self, prompt: bytes, kind: Kind) -> list[Match]:
        """Return the files of this kind whose stretch begins on this prompt."""
        names = self.names()
        self.labels.keep_only(names)
        files = list(_parse_names(names, kind))
        starts = [file.start for file in files]
        ends = [file.end for file in files]
        digests = _digests(prompt, starts + ends)
        found = []
        for name, start, end, start_digest, end_digest in files:
            if digests.get(end) == end_digest:
                found.append(Match(name, start, end, end))
                continue
            # If the prompt leaves a stretch somewhere, only the file's tokens show where.
            label = self.label(name) if digests.get(start) == start_digest else None
            if label:
                shared = common_length(label.tokens, stretch(prompt, start, end))
                found.append(Match(name, start, end, start + shared))
        return found

    def label(self, name: str) -> Label | None:
        """Return a file's label, or None if the file is gone or damaged."""
        label = self.labels.get(name)
        if label is not None:
            return label
        try:
            with self.folder.open(name) as file:
                label = _own_label(file, name)
        except OSError as error:
            self.drop(name, error)
            return None
        self.labels.add(name, label)
        return label

    def labels_of(self, names: Iterable[str]) -> list[Label]:
        """Return the labels of those of these files that are there and whole."""
        labels = (self.label(name) for name in names)
        return [label for label in labels if label]

    def read(self, name: str) -> bytes:
        """Return a file's state. A damaged file is removed, and raises OSError."""
        with self._reading(name) as (file, label):
            return file_format.read_state(file, label)

    def check(self, name: str) -> None:
        """Check a file's state, as `read` does, without keeping it."""
        with self._reading(name) as (file, label):
            file_format.check_state(file, label)

    def drop(self, name: str, error: OSError) -> None:
        """Remove a file that cannot be used, and record why."""
        self.folder.remove(name)
        why = error.strerror or error
        record(self.fix_id, "retried", f"passed over a cache file: {why}", once=True)

    def is_worth_reading(self, names: Sequence[str], tokens_saved: int) -> bool:
        """Return whether reading these files is quicker than computing so many tokens."""
        labels = self.labels_of(names)
        if tokens_saved <= NEAR or not labels:
            return False
        size = sum(label.state_bytes for label in labels)
        as_recorded = labels[-1].facts["seconds_per_token"]
        return self.read_cost.favours_reading(size, tokens_saved, as_recorded)

    def publish(
        self, path: Path, checksum: int, kind: Kind, tokens: bytes, start: int, **facts: object
    ) -> str:
        """Label a new file that holds a state with this checksum, and return its name."""
        end = length(tokens)
        digests = _digests(tokens, (start, end))
        name = f"{self.identity}-{kind}-{start}-{end}-{digests[start]}-{digests[end]}{_SUFFIX}"
        facts.update(name=name, seconds_per_token=self.read_cost.seconds_per_token)
        facts.update(self.about)
        with path.open("r+b") as file:
            added = file_format.append_label(file, checksum, stretch(tokens, start, end), facts)
            self.allowance.spend(added)
        self.folder.publish(path, name)
        self.labels.discard(name)
        return name

    @contextmanager
    def _reading(self, name: str) -> Iterator[tuple[BinaryIO, Label]]:
        began = time.monotonic()
        try:
            with self.folder.open(name) as file:
                label = _own_label(file, name)
                yield file, label
        except OSError as error:
            self.drop(name, error)
            raise
        self.read_cost.reading.note(label.state_bytes, time.monotonic() - began)


def _parse_names(names: Iterable[str], kind: Kind) -> Iterator[_Name]:
    for name in names:
        parts = _NAME.fullmatch(name)
        if parts and parts[1] == kind:
            yield _Name(name, int(parts[2]), int(parts[3]), parts[4], parts[5])


def _own_label(file: BinaryIO, name: str) -> Label:
    label = file_format.read_label(file)
    if label.facts.get("name") != name:
        raise file_format.DamagedFileError("it was written under another name")
    return label


def _digests(tokens: bytes, positions: Iterable[int]) -> dict[int, str]:
    """Return the digest of the tokens before each of these positions that they reach."""
    running = hashlib.sha256()
    done = 0
    found = {}
    for position in sorted(at for at in set(positions) if at <= length(tokens)):
        running.update(stretch(tokens, done, position))
        found[position] = running.hexdigest()[:32]
        done = position
    return found
