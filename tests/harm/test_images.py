"""On each server, a reply depends on its own image: cold, cached, and after an injected failure."""

import image_faults
import pytest
from support import run
from tiers import full, slow

from fixserve_compat.llama_cpp.cases.images import serve_with_images
from fixserve_compat.llama_cpp.inside import fail_once
from fixserve_compat.llama_cpp.serving import tiny_gguf, writing_python
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.mlx_lm.architectures import VARIABLES, tiny_architecture
from fixserve_compat.mlx_vlm import serving as mlx_vlm
from fixserve_compat.mlx_vlm.architectures import tiny_family
from fixserve_compat.storage import serving as storage
from fixserve_compat.workloads.images import with_image
from fixserve_compat.workloads.requests import require, same_answer, words

SHADES = {"red": 1, "blue": 77}
# It takes content in parts, as the template of a model that sees does.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    f"{{{{ part.text if part.type == 'text' else '{image_faults.IMAGE_TOKEN}' }}}}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{# kept #}"
)


def is_same(reply, other):
    """The MLX models' texts say little, so their log-probabilities are compared too."""
    return same_answer("", reply, other).holds


def chats_and_bare_replies(bare, settings):
    """A question about each image, and the next turn of each conversation."""
    chats, replies = {}, {}
    for name, shade in SHADES.items():
        question = with_image({"role": "user", "content": f"What is this? {words(8)}"}, shade, 160)
        chats[name] = [{"role": "system", "content": words(12)}, question]
        replies[name] = require(bare.chat(chats[name], **settings))
    for name in SHADES:
        answer = {"role": "assistant", "content": replies[name].text}
        later = chats[f"{name} later"] = [*chats[name], answer, {"role": "user", "content": "Why"}]
        replies[f"{name} later"] = require(bare.chat(later, **settings))
    return chats, replies


def check_images(bed, start, **settings):
    """`start` gives a server that obeys `image_faults.ARMED`. Return the cached tokens."""
    settings = {"max_tokens": 10, "temperature": 0, **settings}
    with bed.unpatched() as lab, start(lab) as bare:
        chats, expected = chats_and_bare_replies(bare, settings)
    assert not is_same(expected["red"], expected["blue"])

    with bed.patched() as lab, start(lab) as server:
        cached_tokens = 0
        for name in ("red", "red later", "blue", "blue", "red", "blue later", "red later"):
            reply = server.chat(chats[name], **settings)
            assert is_same(reply, expected[name]), (name, str(reply))
            cached_tokens += reply.cached_tokens

        armed = lab.directory / image_faults.ARMED
        for steps_before in (0, 1, 2, 6):
            for name in SHADES:
                armed.write_text(str(steps_before))
                reply = server.chat(chats[name], **settings)
                assert not armed.exists(), "no step failed"
                has_failed_clearly = reply.status == 500 and reply.error
                assert has_failed_clearly or is_same(reply, expected[name]), (steps_before, reply)
                assert is_same(server.chat(chats[name], **settings), expected[name])
    return cached_tokens


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "chat_format", "flags"),
    [
        ("dense", "qwen2.5-vl", ()),
        slow("deltanet", "qwen2.5-vl", ("--logits_all", True, "--n_ctx", 256)),
        ("deltanet", "mtmd", ("--cache", True)),
        pytest.param("hybrid", "llava-1-5", (), marks=pytest.mark.slow),
        pytest.param("sliding", "llava-1-6", ("--cache", True), marks=pytest.mark.slow),
    ],
)
def test_llama_cpp_python(testbed, kind, chat_format, flags):
    def start(lab):
        model = with_template(lab, kind) if chat_format == "mtmd" else ""
        options = {"kind": kind, "model": model, "chat_format": chat_format}
        return serve_with_images(lab, *flags, prepare=(fail_once,), **options)

    # Its handlers read each prompt anew.
    assert check_images(testbed("0.3.38", "llama-cpp"), start) == 0


def with_template(lab, kind):
    """A copy of a tiny GGUF, whose template takes content in parts."""
    copy = lab.directory / "model.gguf"
    script = ("-m", "gguf.scripts.gguf_new_metadata", "--chat-template", TEMPLATE)
    done = run(writing_python(), *script, tiny_gguf(kind), copy)
    assert done.returncode == 0, done.stderr
    return str(copy)


@pytest.mark.parametrize(
    ("version", "kind"),
    [
        slow("9222", "dense"),
        ("9222", "deltanet"),
        pytest.param("1!1.0.0", "dense", marks=pytest.mark.slow),
        full("1!1.0.0", "deltanet"),
    ],
)
def test_llama_server(testbed, version, kind):
    def start(lab):
        variables = image_faults.variables_for_llama_server(lab)
        return llama_server.serve(lab, *llama_server.image_flags(), kind=kind, variables=variables)

    assert check_images(testbed(version, "llama-server"), start, ignore_eos=True) > 0


@pytest.mark.full
@pytest.mark.parametrize("family", [slow("qwen3_vl"), "qwen3_5"])
def test_mlx_vlm(testbed, family):
    bed = testbed("0.8.6", "mlx-vlm")
    with bed.unpatched() as lab:
        model = tiny_family(lab, family)

    def start(lab):
        # As `prefix-cache` does, which needs the gateway.
        cache = {"APC_ENABLED": "1", "APC_DISK_ENABLED": "0"} if lab.patched else {}
        fault = (image_faults.fail_once_in, f"mlx_vlm.models.{family}.language", "LanguageModel")
        return mlx_vlm.serve(lab, model=model, prepare=fault, variables=VARIABLES | cache)

    cached_tokens = check_images(bed, start, model=model, enable_thinking=False, logprobs=True)
    # For a dense model, the server stores a prompt with an image but never reuses the image.
    assert cached_tokens > 0 or family == "qwen3_vl"


@pytest.mark.full
@pytest.mark.parametrize(
    "architecture", [slow("llama"), "qwen3_5", pytest.param("gemma3_text", marks=pytest.mark.slow)]
)
def test_mlx_lm_with_an_injected_vision_tower(testbed, architecture):
    def start(lab):
        flags = ("--model", tiny_architecture(lab, architecture).path, "--chat-template", TEMPLATE)
        eyes = (image_faults.give_mlx_lm_eyes, architecture)
        return lab.serve(*flags, prepare=eyes, variables=VARIABLES)

    # A reply of letters encodes to the same tokens again, so the next turn finds it cached.
    letters = dict.fromkeys(map(str, range(69, 95)), 30)
    assert check_images(testbed("0.32.2"), start, logprobs=True, logit_bias=letters) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "version", "kind"),
    [
        ("llama-server", "1!1.0.0", "dense"),
        ("llama-server", "1!1.0.0", "deltanet"),
        ("llama-server", "9222", "deltanet"),
        ("mlx-vlm", "0.8.6", "gemma"),
    ],
)
def test_the_disk_cache_gives_no_answer_from_another_image(testbed, name, version, kind):
    def chat_about(shade):
        question = with_image({"role": "user", "content": words(300, 1)}, shade, 160)
        return [{"role": "system", "content": words(300)}, question]

    flags = llama_server.image_flags() if name == "llama-server" else ()
    red, blue = map(chat_about, SHADES.values())
    with testbed(version, name).patched() as lab:
        model = storage.model_of(lab, kind)
        off = {"FIXSERVE_DISABLE": "*", "APC_ENABLED": "0"}
        with storage.serve(lab, model, *flags, variables=off) as bare:
            expected = [require(bare.ask(chat, cache_prompt=False)) for chat in (blue, red)]
        assert not is_same(*expected)
        with storage.serve(lab, model, *flags) as first:
            require(first.ask(red))
            storage.let_it_write(lab)
        for chat, right in zip((blue, red), expected, strict=True):
            with storage.serve(lab, model, *flags) as restarted:
                reply = restarted.ask(chat)
            assert is_same(reply, right)
