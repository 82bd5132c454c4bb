"""Copies SmolVLM-256M in a form that a CPU can bear. Runs in mlx-vlm's Python."""

import json
import shutil
from pathlib import Path

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
FILES = ("*.json", "*.txt", "model.safetensors")
_PIXELS = 128
# The side of the square of patches that makes one token, in pixels.
_PIXELS_PER_TOKEN = 64


def write_model(folder: str, source: str) -> None:
    """Write the trained weights in float32, with each image as one small tile."""
    import mlx.core as mx

    target = Path(folder)
    for file in (*Path(source).glob("*.json"), *Path(source).glob("*.txt")):
        shutil.copyfile(file, target / file.name)
    size = {"longest_edge": _PIXELS}
    changes = {
        "preprocessor_config.json": {
            "do_image_splitting": False,
            "size": size,
            "max_image_size": size,
        },
        "processor_config.json": {"image_seq_len": (_PIXELS // _PIXELS_PER_TOKEN) ** 2},
    }
    for name, change in changes.items():
        settings = json.loads((target / name).read_text())
        (target / name).write_text(json.dumps(settings | change))
    weights = mx.load(str(Path(source, "model.safetensors")))
    assert isinstance(weights, dict)
    exact = {name: weight.astype(mx.float32) for name, weight in weights.items()}
    mx.save_safetensors(str(target / "model.safetensors"), exact)
