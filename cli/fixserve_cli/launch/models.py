"""Tells what kind of model a name stands for, and downloads it if it is on Hugging Face."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fixserve import FixserveError

Kind = Literal["mlx", "vision", "gguf"]

_REPOSITORY = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?::(?P<quantisation>[\w./-]+))?")
_HUB = re.compile(r"(https://)?(huggingface|hf)\.co/")
_LATER_PART = re.compile(r"-(?!00001)[0-9]{5}-of-[0-9]{5}\.gguf$")
_FIRST_PART = re.compile(r"-00001(-of-[0-9]{5}\.gguf)$")
# llama.cpp takes these too, if no quantisation is named.
_USUAL_QUANTISATIONS = ("Q4_K_M", "Q4_0")
_VISION_CONFIGS = ("vision_config", "vision_tower", "mm_vision_tower")
_MLX_SUFFIXES = (".json", ".safetensors", ".model", ".tiktoken", ".txt", ".jinja", ".jsonl")
_CONFIG = "config.json"
_WHAT_A_MODEL_IS = "Give an MLX folder, a GGUF file, or a repository on Hugging Face as ORG/NAME."


@dataclass
class ModelSource:
    """A model, and `name` as the user gave it. A server is told `path`, or else `repository`.

    `weights` are its large files, and `projector` is the GGUF with which it reads images. The files
    of a repository are known only after `download`.
    """

    name: str
    kind: Kind
    path: Path | None = None
    repository: str | None = None
    weights: list[Path] = field(default_factory=list)
    projector: Path | None = None
    download: Callable[[], None] = lambda: None

    @property
    def nbytes(self) -> int:
        """The size of all that the server has to load."""
        return sum(file.stat().st_size for file in filter(None, (*self.weights, self.projector)))


def find_model(name: str) -> ModelSource:
    """Return the model that a path or a repository stands for. Nothing large is downloaded yet."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.is_dir():
        files = sorted(entry.name for entry in path.iterdir())
        source = _described(name, files, None, lambda: path / _CONFIG)
        _locate(source, path, _files_for(source, files, None))
        return source
    if path.is_file():
        return _from_a_file(name, path)
    found = _REPOSITORY.fullmatch(_HUB.sub("", name, count=1))
    if found is None or (name.endswith(".gguf") and not found["quantisation"]):
        raise FixserveError(f"There is nothing at {name!r}. {_WHAT_A_MODEL_IS}")
    return _from_a_repository(name, found["id"], found["quantisation"])


def _from_a_file(name: str, path: Path) -> ModelSource:
    try:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
    except OSError as error:
        raise FixserveError(f"Cannot read {name!r}: {error.strerror}.") from None
    if not is_gguf:
        raise FixserveError(f"{name!r} is no GGUF file. {_WHAT_A_MODEL_IS}")
    source = ModelSource(name, "gguf")
    _locate(source, path.parent, _parts_of(path.name, os.listdir(path.parent)))
    return source


def _from_a_repository(name: str, repository: str, quantisation: str | None) -> ModelSource:
    from fixserve_cli.launch import hub  # its library takes long to import

    files = hub.files_in(repository)
    source = _described(
        name, files, quantisation, lambda: hub.download(repository, [_CONFIG]) / _CONFIG
    )
    source.repository = repository
    wanted = _files_for(source, files, quantisation)
    if folder := hub.folder_with(repository, wanted):
        _locate(source, folder, wanted)
    else:
        source.download = lambda: _locate(source, hub.download(repository, wanted), wanted)
    return source


def _described(
    name: str, files: Sequence[str], quantisation: str | None, config: Callable[[], Path]
) -> ModelSource:
    """Tell a model's kind from the names of its files, and its config if it has one."""
    is_for_mlx = _CONFIG in files and any(file.endswith(".safetensors") for file in files)
    if is_for_mlx and not quantisation:
        return ModelSource(name, "vision" if _sees_images(config()) else "mlx")
    if any(file.endswith(".gguf") for file in files):
        return ModelSource(name, "gguf")
    lacks = (
        "GGUF file" if quantisation else f"GGUF file, and no {_CONFIG} beside .safetensors files"
    )
    raise FixserveError(f"{name!r} has no {lacks}. {_WHAT_A_MODEL_IS}")


def _sees_images(config: Path) -> bool:
    try:
        values = json.loads(config.read_bytes())
        return any(values.get(key) for key in _VISION_CONFIGS)
    except (OSError, ValueError, AttributeError) as error:
        raise FixserveError(f"Cannot read {config}: {error}. Get the model again.") from None


def _files_for(source: ModelSource, files: Sequence[str], quantisation: str | None) -> list[str]:
    """Return the files that a server needs. Of a GGUF, its first part leads."""
    if source.kind != "gguf":
        return [file for file in files if "/" not in file and file.endswith(_MLX_SUFFIXES)]
    ggufs = [file for file in files if file.endswith(".gguf")]
    projectors = [file for file in ggufs if _is_a_projector(file)]
    models = [file for file in ggufs if file not in projectors and not _LATER_PART.search(file)]
    chosen = _chosen_among(source.name, models, quantisation)
    # In a folder with several models, a projector may be any one's.
    is_its_own = source.repository is not None or len(models) == 1
    projectors.sort(key=lambda file: not _has_tag(file, "F16"))
    return [*_parts_of(chosen, ggufs), *(projectors[:1] if is_its_own else ())]


def _chosen_among(name: str, models: Sequence[str], quantisation: str | None) -> str:
    if len(models) == 1 and not quantisation:
        return models[0]
    for tag in [quantisation] if quantisation else _USUAL_QUANTISATIONS:
        fitting = [file for file in models if file == tag or _has_tag(file, tag)]
        if len(fitting) == 1:
            return fitting[0]
    raise FixserveError(
        f"Which GGUF of {name!r}? Give its path, or its name or quantisation after a repository, "
        f"as in ORG/NAME:Q8_0. There are: {', '.join(models) or 'none'}."
    )


def _has_tag(file: str, tag: str) -> bool:
    return bool(re.search(rf"(^|[-._]){re.escape(tag)}[-.]", Path(file).name, re.IGNORECASE))


def _is_a_projector(file: str) -> bool:
    return "mmproj" in Path(file).name.lower()


def _parts_of(first: str, files: Sequence[str]) -> list[str]:
    """Return all parts of a GGUF that is split, or else that one file."""
    found = _FIRST_PART.search(first)
    if found is None:
        return [first]
    pattern = f"{re.escape(first[: found.start()])}-[0-9]{{5}}{re.escape(found[1])}"
    return sorted(file for file in files if re.fullmatch(pattern, file))


def _locate(source: ModelSource, folder: Path, files: Sequence[str]) -> None:
    """Note where a model's files are on this machine."""
    if source.kind != "gguf":
        source.path = folder
        source.weights = [folder / file for file in files if file.endswith(".safetensors")]
        return
    first, *others = files
    source.path = folder / first
    source.weights = [source.path, *(folder / file for file in others if not _is_a_projector(file))]
    source.projector = next((folder / file for file in others if _is_a_projector(file)), None)
