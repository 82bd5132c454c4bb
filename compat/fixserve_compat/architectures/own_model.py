"""Tells which servers can run a user's own model."""

import json
from pathlib import Path

from fixserve import FixserveError
from fixserve_compat.architectures.subject import Model

# Messages then have about as many tokens as those of the tiny models.
_CHARACTERS_PER_TOKEN = 4


def own_model(path: str) -> tuple[Model, tuple[str, ...]]:
    """The model, and the servers that take its format. The first is the default."""
    given = Path(path).expanduser().absolute()
    try:
        if given.is_file():
            with given.open("rb") as file:
                is_gguf, config = file.read(4) == b"GGUF", None
        else:
            is_gguf, config = False, json.loads((given / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or "its config.json is not JSON"
        raise _unreadable(path, problem) from None
    if not (is_gguf or isinstance(config, dict)):
        raise _unreadable(path, "it is no GGUF file, and has no config")
    sees_images = bool(config and config.get("vision_config"))
    servers = ("llama-server", "llama-cpp") if is_gguf else ("mlx-lm", "mlx-vlm")
    model = Model(given.name, str(given), "", _CHARACTERS_PER_TOKEN, True, sees_images)
    return model, servers


def _unreadable(path: str, problem: str) -> FixserveError:
    remedy = "Give a GGUF file, or a downloaded MLX model's folder, with its config.json."
    return FixserveError(f"Cannot read a model at {path}: {problem}. {remedy}")
