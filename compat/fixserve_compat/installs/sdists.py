"""Source distributions from the package index, for what their wheels leave out."""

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
    url: str
    digest: str

    @classmethod
    def find(cls, requirements: Sequence[str]) -> "Sdist":
        options = ("--no-deps", "--format", "pylock.toml")
        pins = uv("pip", "compile", *options, "-", stdin="\n".join(requirements))
        archive = tomllib.loads(pins)["packages"][0]["sdist"]
        return cls(archive["url"], archive["hashes"]["sha256"])

    def unpack(self, scratch: Path) -> Path:
        """The archive's top folder, inside an empty `scratch`."""
        path, _ = urllib.request.urlretrieve(self.url, scratch / "source.tar.gz")
        if hashlib.sha256(Path(path).read_bytes()).hexdigest() != self.digest:
            raise FixserveError(f"{self.url} does not match its checksum. Run the command again.")
        with tarfile.open(path) as archive:
            archive.extractall(scratch, filter="data")
        return next(entry for entry in scratch.iterdir() if entry.is_dir())
