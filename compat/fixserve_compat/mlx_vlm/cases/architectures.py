"""Cases with model families whose inputs or positions go wrong in a batch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.architectures.judging import scenes_hold
from fixserve_compat.architectures.subject import Model
from fixserve_compat.mlx_lm.architectures import VARIABLES
from fixserve_compat.mlx_lm.inside.graphs import MOST_PENDING, pending_nodes
from fixserve_compat.mlx_vlm import architectures
from fixserve_compat.mlx_vlm.host import Host, generation
from fixserve_compat.mlx_vlm.serving import ask, question, serve, tiny_gemma
from fixserve_compat.workloads.chunks import whole_chunks
from fixserve_compat.workloads.requests import matches_alone, require, words

_ID = "mlx-vlm.own-prefill"
_WITH_A_BATCH = ">=0.5"
_WITHOUT = "<0.5"


def _family(lab: Lab, name: str) -> Model:
    return Model(name, architectures.tiny_family(lab, name))


def deepstack_in_a_batch(lab: Lab) -> Evidence:
    """Qwen3-VL runs with prefill steps so short that they end inside images."""
    flags = ("--prefill-step-size", 20)
    return scenes_hold(architectures, lab, _family(lab, "qwen3_vl"), *flags, chats=False)


def generate_at_once(folder: str, images: list[str]) -> list[Any]:
    host = Host(folder)
    texts = ["Say.", "What is in this picture?"]
    options = {"max_tokens": 8, "group_by_shape": False}
    batch = host.vlm.batch_generate(host.model, host.processor, images, prompts=texts, **options)
    alone = [
        host.vlm.generate(host.model, host.processor, host.prompt(text, 1), [image], max_tokens=8)
        for text, image in zip(texts, images, strict=True)
    ]
    return [[text.strip() for text in batch.texts], [result.text.strip() for result in alone]]


def deepstack_in_batch_generate(lab: Lab) -> Evidence:
    """The library embeds two prompts with their images in one call, and has to keep them so."""
    images = [f"{tiny_gemma(lab)}/{name}" for name in ("wide.jpg", "square.png")]
    outcome = lab.attempt(
        generate_at_once, _family(lab, "qwen3_vl").path, images, variables=VARIABLES
    )
    yield matches_alone("each row gets its answer alone", outcome)


def positions_in_a_batch(lab: Lab) -> Evidence:
    """Ring's linear attention gives a row of a batch another's position."""
    model = replace(_family(lab, "bailing_moe_linear"), sees_images=False)
    return scenes_hold(architectures, lab, model, chats=False)


def images_in_turn(lab: Lab) -> Evidence:
    """A server that has no batch gets three image requests at once."""
    images = ("square.png", "wide.jpg", "tall.png")
    bodies = [question(lab, words(2 + 5 * n, n), image) for n, image in enumerate(images)]
    with serve(lab) as server, ThreadPoolExecutor(len(bodies)) as pool:
        alone = [require(ask(server, body)).text for body in bodies]
        together = [reply.text for reply in pool.map(partial(ask, server), bodies)]
    yield Check.equal("each gets its answer alone", together, alone)


def most_pending(folder: str, steps: int) -> list[int]:
    """Return the most pending operations on the single path, and in a batch.

    They are counted in each layer's cache, and in the tokens that processors see.
    """
    import mlx.core as mx

    host = Host(folder)
    seen: list[Any] = []

    def ignore_tokens(tokens: Any, logits: Any) -> Any:
        seen[:] = [tokens]
        return logits

    cache = host.model.language_model.make_cache()
    options = {"prompt_cache": cache, "logits_processors": [ignore_tokens], "max_tokens": steps + 9}
    single = generation().generate_step(mx.array([[5, 6, 7]]), host.model, None, None, **options)
    host.start()
    host.insert([("One", []), ("Two", [])], [steps + 9] * 2)
    for _ in range(steps):
        next(single)
        host.step()
    return [max(map(pending_nodes, held)) for held in ([*cache, seen], host.live_cache())]


def long_reply(lab: Lab) -> Evidence:
    """A reply takes 200 steps. On Metal, each pending node holds one of 499,000 buffers."""
    counts = lab.call(most_pending, tiny_gemma(lab), 200, variables=VARIABLES)
    yield Check("few nodes are pending", max(counts) <= MOST_PENDING, f"{counts} nodes")


def home_of_the_chunked_cache() -> str:
    return str(import_module("mlx_vlm.models.cache").ChunkedKVCache.__module__)


def chunked_cache_of_mlx_lm(lab: Lab) -> Evidence:
    """An early release has no such class of its own. It uses mlx-lm's, which has its own fix."""
    yield Check.equal("it is mlx-lm's", lab.call(home_of_the_chunked_cache), "mlx_lm.models.cache")


CASES = [
    Case("mlx-vlm.settle-caches", long_reply),
    Case("mlx-vlm.chunked-cache", chunked_cache_of_mlx_lm, versions="<0.5"),
    Case("mlx-vlm.chunked-cache", whole_chunks, versions=">=0.5"),
    Case(_ID, deepstack_in_a_batch, versions=_WITH_A_BATCH),
    Case("mlx-vlm.batch-padding", deepstack_in_batch_generate, versions=_WITH_A_BATCH),
    Case(_ID, images_in_turn, versions=_WITHOUT),
    Case("mlx-vlm.batch-probe", positions_in_a_batch, versions=_WITH_A_BATCH),
    Case("mlx-vlm.batch-probe", images_in_turn, versions=_WITHOUT),
]
