"""Calls mlx-lm as the app does: one thread, a batch generator, and a store with no byte limit."""

from queue import Queue
from threading import Event, Thread
from types import SimpleNamespace

from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import LRUPromptCache

from fixserve_compat.mlx_lm.inside.driver import load
from mlx_engine.model_kit.batched_model_kit_types import BatchedGenerationResponse


def _prepare_prompt_cache_for_generation(store, key, prompt_tokens):
    cache, rest = store.fetch_nearest_cache(key, prompt_tokens)
    return (cache, prompt_tokens[: -len(rest)], rest) if rest else (None, [], prompt_tokens)


class BatchedModelKit:
    def __init__(self, folder):
        self.folder, self.model, self.death = folder, None, None
        self._requests, self._startup_complete = Queue(), Event()
        self._prompt_cache, self._batch_results = LRUPromptCache(), {}
        Thread(target=self._live, daemon=True).start()
        self._startup_complete.wait()

    def generate(self, prompt, options, *, sampler):
        if self.death:
            raise self.death
        request = SimpleNamespace(rqueue=Queue(), tokens=[*prompt], sampler=sampler, **options)
        request.prompt_tokens = prompt
        self._requests.put(request)
        return self._read(request.rqueue)

    def _read(self, queue):
        for item in iter(queue.get, None):
            if isinstance(item, Exception):
                raise item
            yield item

    def _live(self):
        try:
            self._generate()
        except Exception as error:
            self.death = error
            for request in self._batch_results.values():
                request.rqueue.put(error)

    def _generate(self):
        self.model = self.model or load(self.folder)
        self._startup_complete.set()
        batch = BatchGenerator(self.model, prefill_batch_size=1)
        while True:
            if not (self._batch_results and self._requests.empty()):
                self._admit(batch, self._requests.get())
            for each in batch.next()[1]:
                self._deliver(each, self._batch_results[each.uid])

    def _admit(self, batch, request):
        store, limits = self._prompt_cache, [request.max_tokens]
        cache, start, rest = _prepare_prompt_cache_for_generation(store, "model", request.tokens)
        rows = {"caches": [cache], "all_tokens": [start], "samplers": [request.sampler]}
        self._batch_results[batch.insert([rest], limits, **rows)[0]] = request

    def _deliver(self, step, request):
        request.tokens.append(step.token)
        request.rqueue.put(BatchedGenerationResponse(step.token, step.logprobs[step.token].item()))
        if step.finish_reason:
            self._prompt_cache.insert_cache("model", request.tokens, step.prompt_cache)
            self._batch_results.pop(step.uid).rqueue.put(None)
