"""Drives mlx-vlm's library as a host does. Runs in its Python."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any


def generation() -> Any:
    return import_module("mlx_vlm.generate")


class Host:
    """One interface to the batch generators of every release."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.vlm: Any = import_module("mlx_vlm")
        self.model, self.processor = self.vlm.load(folder)
        self.output: dict[int, list[int]] = {}
        self.endings: dict[int, str] = {}
        self._embeddings: dict[str, Any] = {}

    def prompt(self, text: str, images: int = 0) -> str:
        return str(
            self.vlm.apply_chat_template(self.processor, self.model.config, text, num_images=images)
        )

    def paths(self, images: Sequence[str]) -> list[str]:
        return [str(Path(self.folder, name)) for name in images]

    def inputs(self, text: str, images: Sequence[str] = ()) -> dict[str, Any]:
        prompt = self.prompt(text, len(images))
        return dict(
            self.vlm.prepare_inputs(
                self.processor, images=self.paths(images) or None, prompts=prompt
            )
        )

    def embed(self, inputs: dict[str, Any]) -> dict[str, Any]:
        found = self.model.get_input_embeddings(inputs["input_ids"], inputs.get("pixel_values"))
        return {name: value for name, value in found.to_dict().items() if value is not None}

    def alone(
        self,
        text: str,
        images: Sequence[str],
        count: int,
        processors: Sequence[Any] = (),
        sampler: Any = None,
    ) -> list[int]:
        """A cold run of one sequence, through no generator of upstream's."""
        import mlx.core as mx

        inputs, language = self.inputs(text, images), self.model.language_model
        cache, tokens, output = language.make_cache(), inputs["input_ids"][0].tolist(), list[int]()
        step = language(inputs["input_ids"], cache=cache, **self.embed(inputs))
        for _ in range(count):
            logits = step.logits[:, -1]
            for processor in processors:
                logits = processor(mx.array(tokens + output), logits)
            output.append(int((sampler(logits) if sampler else mx.argmax(logits)).item().real))
            step = language(mx.array([output[-1:]]), cache=cache)
        return output

    def start(self, **options: Any) -> None:
        self.generator = generation().BatchGenerator(
            self.model.language_model, self.processor, **options
        )
        self.output, self.endings = {}, {}
        self.staged = hasattr(self.generator, "has_work")

    def insert(
        self, rows: Sequence[tuple[str, Sequence[str]]], counts: list[int], **per_row: Any
    ) -> list[int]:
        """Each row is a text and its images. Older releases take their embeddings with the step."""
        import mlx.core as mx

        inputs = [self.inputs(*row) for row in rows]
        prompts, embedded = (
            [i["input_ids"][0].tolist() for i in inputs],
            list(map(self.embed, inputs)),
        )
        if self.staged:
            per_row["prompt_kwargs"] = embedded
        else:
            width = max(map(len, prompts))

            def padded(array: Any) -> Any:
                return mx.pad(
                    array, [(0, 0), (width - array.shape[1], 0), *[(0, 0)] * (array.ndim - 2)]
                )

            self._embeddings = {
                name: mx.concatenate([padded(row[name]) for row in embedded])
                for name in embedded[0]
            }
        uids: list[int] = self.generator.insert(prompts, counts, **per_row)
        self.output |= {uid: [] for uid in uids}
        return uids

    def step(self) -> None:
        step = self.generator.next(**self._embeddings)
        for response in step[1] if self.staged else step:
            self.output[response.uid].append(response.token)
            if response.finish_reason:
                self.endings[response.uid] = response.finish_reason

    def live_cache(self) -> list[Any]:
        if self.staged:
            return list(self.generator._generation_batch.prompt_cache)
        return list(self.generator.active_batch.cache)

    def finish(self) -> None:
        for _ in range(1000):
            if self.endings.keys() == self.output.keys():
                return
            self.step()
        raise RuntimeError("a sequence never finished")
