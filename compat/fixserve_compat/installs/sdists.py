"""Fetches source distributions from the package index, for what their wheels leave out."""

import hashlib
import sys
import tarfile
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fixserve import FixserveError
from fixserve_compat.installs.environments import uv

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Sdist:
    """The address of a source archive, and its SHA-256."""

    url: str
    digest: str

    @classmethod
    def find(cls, requirements: Sequence[str]) -> "Sdist":
        """Ask the package index for the source archive of the first requirement."""
        options = ("--no-deps", "--format", "pylock.toml")
        pins = uv("pip", "compile", *options, "-", stdin="\n".join(requirements))
        archive = tomllib.loads(pins)["packages"][0]["sdist"]
        return cls(archive["url"], archive["hashes"]["sha256"])

    def unpack(self, scratch: Path) -> Path:
        """Download and unpack the archive into an empty `scratch`, and return its top folder."""
        path, _ = urllib.request.urlretrieve(self.url, scratch / "source.tar.gz")
        if hashlib.sha256(Path(path).read_bytes()).hexdigest() != self.digest:
            raise FixserveError(f"{self.url} does not match its checksum. Run the command again.")
        with tarfile.open(path) as archive:
            archive.extractall(scratch, filter="data")
        return next(entry for entry in scratch.iterdir() if entry.is_dir())
