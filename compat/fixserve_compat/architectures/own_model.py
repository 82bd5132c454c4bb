"""Finds a user's own model, and tells which servers can run it."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fixserve import FixserveError
from fixserve_compat.architectures.subject import Model
from fixserve_compat.mlx_lm.models import download, newest_mlx_lm

# Messages then have about as many tokens as those of the tiny models.
_CHARACTERS_PER_TOKEN = 4
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILES = ("*.json", "model*.safetensors", "*.txt", "*.jinja", "*.model", "*.tiktoken")


class OwnModel(NamedTuple):
    """The `able` servers take the model's format. The `usual` ones are checked by default."""

    model: Model
    able: tuple[str, ...]
    usual: tuple[str, ...]


def own_model(path: str, say: Callable[[str], object]) -> OwnModel:
    """Read a GGUF file or an MLX folder, or fetch a repository as the servers would."""
    given = Path(path).expanduser().absolute()
    name = given.name
    if _REPOSITORY.fullmatch(path) and not given.exists() and given.suffix != ".gguf":
        say(f"fetching {path} from Hugging Face, unless it is in the cache")
        given = _fetched(path)
    is_gguf = False
    config = None
    try:
        if given.is_file():
            with given.open("rb") as file:
                is_gguf = file.read(4) == b"GGUF"
        else:
            config = json.loads((given / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or "its config.json is not JSON"
        raise _unreadable(path, problem) from None
    if not (is_gguf or isinstance(config, dict)):
        raise _unreadable(path, "it is no GGUF file, and has no config")
    sees_images = bool(config and config.get("vision_config"))
    able = ("llama-server", "llama-cpp") if is_gguf else ("mlx-lm", "mlx-vlm")
    usual = able if is_gguf or sees_images else ("mlx-lm",)
    model = Model(
        name, str(given), scale=_CHARACTERS_PER_TOKEN, is_own=True, sees_images=sees_images
    )
    return OwnModel(model, able, usual)


def _fetched(repository: str) -> Path:
    with newest_mlx_lm() as lab:
        try:
            return Path(download(lab, *_FILES, repository=repository))
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            problem = f"there is no such folder, and Hugging Face does not give it ({cause})"
            raise _unreadable(repository, problem) from None


def _unreadable(path: str, problem: str) -> FixserveError:
    remedy = "Give a GGUF file, or an MLX model's folder or repository, with its config.json."
    return FixserveError(f"Cannot read a model at {path}: {problem}. {remedy}")
