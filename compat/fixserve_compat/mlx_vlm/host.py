"""Drives mlx-vlm's library as a host does. Runs in its Python."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any


def generation() -> Any:
    return import_module("mlx_vlm.generate")


class Host:
    """Gives one interface to the batch generators of every release."""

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
        """Return the tokens of a cold run of one sequence, through no generator of upstream's."""
        import mlx.core as mx

        inputs = self.inputs(text, images)
        language = self.model.language_model
        cache = language.make_cache()
        tokens = inputs["input_ids"][0].tolist()
        output: list[int] = []
        step = language(inputs["input_ids"], cache=cache, **self.embed(inputs))
        for _ in range(count):
            logits = step.logits[:, -1]
            for processor in processors:
                logits = processor(mx.array(tokens + output), logits)
            token = sampler(logits) if sampler else mx.argmax(logits)
            output.append(int(token.item().real))
            step = language(mx.array([output[-1:]]), cache=cache)
        return output

    def start(self, **options: Any) -> None:
        self.generator = generation().BatchGenerator(
            self.model.language_model, self.processor, **options
        )
        self.output = {}
        self.endings = {}
        self.staged = hasattr(self.generator, "has_work")

    def insert(
        self, rows: Sequence[tuple[str, Sequence[str]]], counts: list[int], **per_row: Any
    ) -> list[int]:
        """Add rows to the batch, and return their ids. Each row is a text and its images."""
        import mlx.core as mx

        inputs = [self.inputs(*row) for row in rows]
        prompts = [each["input_ids"][0].tolist() for each in inputs]
        embedded = [self.embed(each) for each in inputs]
        if self.staged:
            per_row["prompt_kwargs"] = embedded
        else:  # Older releases take the embeddings of all rows with the step, padded on the left.
            width = max(map(len, prompts))

            def padded(array: Any) -> Any:
                padding = [(0, 0)] * array.ndim
                padding[1] = (width - array.shape[1], 0)
                return mx.pad(array, padding)

            self._embeddings = {
                name: mx.concatenate([padded(row[name]) for row in embedded])
                for name in embedded[0]
            }
        uids: list[int] = self.generator.insert(prompts, counts, **per_row)
        self.output |= {uid: [] for uid in uids}
        return uids

    def step(self) -> None:
        responses = self.generator.next(**self._embeddings)
        if self.staged:
            responses = responses[1]  # The first list has the progress of the prefills.
        for response in responses:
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
