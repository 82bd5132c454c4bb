"""Gets a model's files from Hugging Face, into the cache that the servers use too."""

import glob
import sys
from collections.abc import Sequence
from pathlib import Path

import click
import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from fixserve import FixserveError


def files_in(repository: str) -> list[str]:
    """Return the files of a repository, or of its copy here if the hub cannot be asked."""
    try:
        return sorted(file.rfilename for file in huggingface_hub.model_info(repository).siblings)
    except Exception as error:  # the library's HTTP client has errors of its own
        copy = _copy_of(repository)
        if copy is None:
            raise _explained(repository, error) from None
        return sorted(str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file())


def folder_with(repository: str, files: Sequence[str]) -> Path | None:
    """Return the folder of the copy on this machine, if it has all these files."""
    copy = _copy_of(repository)
    return copy if copy and all((copy / file).is_file() for file in files) else None


def download(repository: str, files: Sequence[str]) -> Path:
    """Return the folder with these files. The library shows the progress of those that it lacks."""
    if folder := folder_with(repository, files):
        return folder
    try:
        if len(files) == 1 and files[0].endswith(".json"):
            return Path(huggingface_hub.hf_hub_download(repository, files[0])).parent
        if not sys.stderr.isatty():
            click.echo(f"Downloading {len(files)} files of {repository}", err=True)
        patterns = [glob.escape(file) for file in files]
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:
        raise _explained(repository, error) from None


def _copy_of(repository: str) -> Path | None:
    """Return the cache's folder for a repository's main branch, in the hub's documented layout."""
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
    own = cache / f"models--{repository.replace('/', '--')}"
    try:
        folder = own / "snapshots" / (own / "refs" / "main").read_text().strip()
    except OSError:
        return None
    return folder if folder.is_dir() else None


def _explained(repository: str, error: Exception) -> FixserveError:
    if isinstance(error, GatedRepoError):
        remedy = "Accept its terms on Hugging Face, and set HF_TOKEN."
        return FixserveError(f"{repository} is gated. {remedy}")
    if isinstance(error, RepositoryNotFoundError):
        remedy = "Check its name. For a private repository, set HF_TOKEN."
        return FixserveError(f"{repository} is neither a path nor on Hugging Face. {remedy}")
    cause = str(error).strip().partition("\n")[0]
    remedy = "If it is a path, check that. If not, check the name, the network and the disk."
    return FixserveError(f"Cannot get {repository} from Hugging Face: {cause}\n{remedy}")
