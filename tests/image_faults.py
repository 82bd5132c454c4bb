"""Injects one failed step of the model into the real servers, at a chosen point of a request.

The file `armed` in the server's folder holds how many steps succeed first. The failure removes it.
"""

import zlib
from functools import wraps
from importlib import import_module
from pathlib import Path

ARMED = "armed"
# Token 0 of the tokenizer that the tiny architectures share.
IMAGE_TOKEN = "<|pad|>"
_IMAGE_SIZE = 40

# Newer builds of llama-server call llama_process, and older ones llama_decode.
_SHIM = r"""
#include <stdio.h>
#include <unistd.h>
typedef struct { int n_tokens; void *arrays[6]; } llama_batch;
static int fails(void) {
    int remaining = 0;
    FILE *file = fopen("armed", "r+");
    if (!file) return 0;
    fscanf(file, "%d", &remaining);
    rewind(file);
    fprintf(file, "%d ", remaining - 1);
    fclose(file);
    return remaining <= 0 && !unlink("armed");
}
WEAK int llama_decode(void *context, llama_batch batch);
WEAK int llama_process(void *context, int kind, void *batch);
int REPLACEMENT(llama_decode)(void *context, llama_batch batch) {
    int code = ORIGINAL(llama_decode)(context, batch);
    return fails() ? -3 : code;
}
int REPLACEMENT(llama_process)(void *context, int kind, void *batch) {
    int code = ORIGINAL(llama_process)(context, kind, batch);
    return fails() ? -3 : code;
}
INTERPOSE(llama_decode)
INTERPOSE(llama_process)
"""


def variables_for_llama_server(lab):
    from preloading import preloaded  # a server imports this file too

    return preloaded(_SHIM, lab.directory / "shim.so")


def fail_once_in(module, class_name):
    """Make one step of a model raise after it has done its work, and so changed the cache."""
    model = getattr(import_module(module), class_name)
    forward = model.__call__
    armed = Path(ARMED)

    @wraps(forward)
    def faulty(*arguments, **options):
        output = forward(*arguments, **options)
        if armed.exists():
            remaining = int(armed.read_text())
            if not remaining:
                armed.unlink()
                raise RuntimeError("injected failure")
            armed.write_text(str(remaining - 1))
        return output

    model.__call__ = faulty


def give_mlx_lm_eyes(architecture):
    """Give a model a stand-in vision tower, as only Muse Spark has one, and it needs Metal.

    The server's own handling of images, with its cache keys, stays as it is.
    """
    import mlx.core as mx

    class Processor:
        image_token = IMAGE_TOKEN

        def __call__(self, text, *, images):
            return text.replace(IMAGE_TOKEN, IMAGE_TOKEN * _IMAGE_SIZE), images

    def embed_inputs(model, inputs, *, pixel_values):
        table = next(m for name, m in model.named_modules() if name.endswith("embed_tokens"))
        rows = table(inputs)
        places = mx.array([place for place, token in enumerate(inputs.tolist()) if token == 0])
        shape = (_IMAGE_SIZE, rows.shape[-1])
        seen = [mx.random.normal(shape, key=mx.random.key(image)) for image in pixel_values]
        rows[places] = mx.concatenate(seen)
        return rows

    server = import_module("mlx_lm.server")
    server.load_processor = lambda model, config: Processor()
    server._decode_image = lambda url: zlib.crc32(url.encode())
    import_module(f"mlx_lm.models.{architecture}").Model.embed_inputs = embed_inputs
    fail_once_in(f"mlx_lm.models.{architecture}", "Model")


def give_mlx_vlm_ears(family):
    """Make the processor hand audio to the model as `sound_clips`, as Nemotron's does."""
    import mlx.core as mx

    utils = import_module("mlx_vlm.utils")
    process = utils.process_inputs
    model = import_module(f"mlx_vlm.models.{family}").Model
    embed = model.get_input_embeddings

    def process_with_audio(processor, prompts, audio=None, **options):
        inputs = dict(process(processor, prompts, **options))
        return inputs | {"sound_clips": mx.array(audio[0][:64])} if audio else inputs

    @wraps(embed)
    def embed_with_audio(*arguments, sound_clips=None, **options):
        features = embed(*arguments, **options)
        if sound_clips is not None:
            features.inputs_embeds[0, :20] += sound_clips
        return features

    utils.process_inputs = process_with_audio
    model.get_input_embeddings = embed_with_audio
