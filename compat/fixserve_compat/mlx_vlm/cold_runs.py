"""Gets answers from mlx-vlm's own library, each from an empty cache. It runs in its Python."""

from importlib import import_module
from typing import Any

from fixserve_compat.architectures.answers import Step
from fixserve_compat.mlx_lm.zoo.cold_runs import rounding_of, step_of


def _chat(messages: list[Any]) -> list[Any]:
    """Return the chat as the server hands it to the library.

    Older releases move all images to the last question.
    """
    in_place = hasattr(import_module("mlx_vlm.prompt_utils"), "normalize_image_content")

    def content(message: dict[str, Any]) -> Any:
        if not in_place or not message.get("images"):
            return message["content"]
        images = [{"type": "image"} for _ in message["images"]]
        return [*images, {"type": "text", "text": message["content"]}]

    return [{"role": message["role"], "content": content(message)} for message in messages]


def cold_runs(
    path: str, chats: list[Any], count: int, image_files: list[str]
) -> tuple[list[list[Step]], float]:
    """Return the answer to each chat, and how far rounding can move a logprob."""
    import mlx.core as mx

    vlm = import_module("mlx_vlm")
    model, processor = vlm.load(path)
    tokenizer = getattr(processor, "tokenizer", processor)
    seen: list[Any] = []

    def keep_logits(_: Any, logits: Any) -> Any:
        seen.append(logits)
        return logits

    def as_text(step: Step) -> Step:
        likeliest_last = reversed(step["logprobs"].items())  # two ids may have one text
        logprobs = {tokenizer.decode([int(token)]): value for token, value in likeliest_last}
        return {"token": tokenizer.decode([int(step["token"])]), "logprobs": logprobs}

    def run(messages: list[Any], **options: Any) -> list[Step]:
        images = [image_files[n] for message in messages for n in message.get("images", ())]
        prompt = vlm.apply_chat_template(
            processor, model.config, _chat(messages), num_images=len(images), enable_thinking=False
        )
        options |= {"max_tokens": count, "temperature": 0, "logits_processors": [keep_logits]}
        results = vlm.stream_generate(model, processor, prompt, images or None, **options)
        # The last result repeats the one before it.
        steps = {r.generation_tokens: step_of(int(r.token), r.logprobs) for r in results}
        return list(map(as_text, steps.values()))

    answers = [run(chat) for chat in chats]
    if seen[0].dtype == mx.float32:
        return answers, 0.0
    again = [run(chat, prefill_step_size=7) for chat in chats[:4]]
    return answers, rounding_of(seen[0], list(zip(again, answers, strict=False)))


def gather_requests(seconds: float) -> None:
    """Make an idle server wait for more requests, as it does with a draft, so that they batch."""
    responder = import_module("mlx_vlm.server.generation").ResponseGenerator
    collect = responder._collect_pending_requests

    def collect_longer(self: Any, *, active: bool, **options: Any) -> Any:
        return collect(self, active=active, **(options | {"coalesce_s": 0 if active else seconds}))

    responder._collect_pending_requests = collect_longer
