"""Finds the files of the models that a server may load, before it has started."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fixserve_patches.llama_server.adapter.flags import Config, Flags, read_sections

_FILE = "-m --model MODEL"
_REPOSITORY = "-hf -hfr --hf-repo HF_REPO"
_OTHER_DOWNLOAD = "-mu --model-url MODEL_URL -dr --docker-repo DOCKER_REPO"
_DRAFT_FILE = "-md --model-draft --spec-draft-model MODEL_DRAFT SPEC_DRAFT_MODEL"
_DRAFT_REPOSITORY = "-hfd -hfrd --hf-repo-draft --spec-draft-hf HFD_REPO SPEC_DRAFT_HF_REPO"
# The first of these variables that is set leads to the downloads.
_DOWNLOADS = {
    "LLAMA_CACHE": "",
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
    "HOME": ".cache/huggingface/hub",
}


class Model(NamedTuple):
    """A model and its flags. Among `files` may be other quantisations of it, and its projector."""

    files: list[Path]
    flags: Flags


def is_router(flags: Flags) -> bool:
    """Return whether the server runs in router mode, as it does if no flag names a model."""
    names_a_model = any(map(flags.value, (_FILE, _REPOSITORY, _OTHER_DOWNLOAD)))
    return not (names_a_model or flags.matches("--(embd|fim|gpt-oss|vision)-.*-(default|spec)"))


def missing_file(flags: Flags) -> str | None:
    """Return the model's file as it was named, if it is not there and is not to be downloaded."""
    path = flags.value(_FILE)
    if not path or flags.value(_REPOSITORY) or flags.value(_OTHER_DOWNLOAD):
        return None
    return None if os.path.exists(path) else path


def models_of(flags: Flags, variables: Mapping[str, str]) -> list[Model]:
    """Return the models that the server may load. One that is not yet downloaded has no files."""
    if not is_router(flags):
        return [Model(_named(flags, variables, _FILE, _REPOSITORY), flags)]
    found = dict(_downloaded(variables)) | dict(_in_folder(flags.value("--models-dir MODELS_DIR")))
    presets: dict[str, Config] = {}
    with suppress(OSError):  # the server reports it
        if path := flags.value("--models-preset MODELS_PRESET"):
            presets |= read_sections(path)
    for_all = presets.pop("*", ())
    models = []
    for name in found.keys() | presets.keys():
        own = flags.with_preset([*for_all, *presets.get(name, ())])
        files = _named(own, variables, _FILE, _REPOSITORY)
        models.append(Model(files or found.get(name) or _of_repository(name, variables), own))
    return models


def draft_files(flags: Flags, variables: Mapping[str, str]) -> list[Path]:
    """Return the files that the draft model may be."""
    return _named(flags, variables, _DRAFT_FILE, _DRAFT_REPOSITORY)


def _named(flags: Flags, variables: Mapping[str, str], file: str, repository: str) -> list[Path]:
    """Return the files that the flag for a `repository`, or else the one for a `file`, names."""
    if name := flags.value(repository):
        return _of_repository(name, variables)
    path = flags.value(file)
    return [Path(path)] if path else []


def _of_repository(name: str, variables: Mapping[str, str]) -> list[Path]:
    return dict(_downloaded(variables)).get(name.partition(":")[0], [])


def _downloaded(variables: Mapping[str, str]) -> Iterator[tuple[str, list[Path]]]:
    """Yield the name and the GGUF files of each repository that has been downloaded."""
    homes = (
        Path(variables[name], rest) for name, rest in _DOWNLOADS.items() if variables.get(name)
    )
    if home := next(homes, None):
        for folder in home.glob("models--*"):
            name = folder.name.removeprefix("models--").replace("--", "/", 1)
            yield name, list(folder.glob("snapshots/*/**/*.gguf"))


def _in_folder(folder: str | None) -> Iterator[tuple[str, list[Path]]]:
    """Yield the name and the files of each model in a router's folder."""
    if not folder:
        return
    for path in Path(folder).glob("*"):
        if path.suffix == ".gguf":
            yield path.stem, [path]
        else:
            yield path.name, list(path.glob("*.gguf"))
