"""Finds the best state to start a request from, and plans the checkpoints that it will leave."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from fixserve import record
from fixserve_patches.checkpoints.recording import Recording, new_store
from fixserve_patches.checkpoints.store import CheckpointStore
from fixserve_patches.checkpoints.tokens import pack
from fixserve_patches.checkpoints.turns import Turns
from fixserve_patches.mlx_lm import cache_parts, history
from fixserve_patches.mlx_lm.peers import peers_of
from fixserve_patches.mlx_lm.upstream import CHECKPOINTS, Cache, caches

ID = "mlx-lm.checkpoint-rescue"


@dataclass
class Lookup:
    """One request of the server, between its tokenizing and its prefill."""

    responder: Any
    tokenizer: Any
    request: Any
    arguments: Any
    recording: Recording | None = None
    resumed: bool = False

    def blank_cache(self) -> Cache:
        provider = self.responder.model_provider
        models = (model for model in (provider.model, provider.draft_model) if model is not None)
        return [layer for model in models for layer in caches.make_prompt_cache(model)]

    def improve(self, model: Any, tokens: list[int], cache: Any, rest: Any) -> tuple[Any, Any]:
        """Take upstream's hit, or a checkpoint if that is nearer."""
        store, prompt, start = self._store(), pack(tokens), len(tokens) - len(rest)
        if resumed := self._resume(store, model, prompt, start):
            record(ID, "repaired", f"resumed at token {resumed[1]} in place of {start}")
            (cache, start), self.resumed = resumed, True
            history.remember_tokens(cache, tokens[:start])
            rest = tokens[start:]
        turns = self._turns()
        system_end = None
        if self.request.request_type == "chat":
            options = {"tools": self.request.tools, **self.responder.cli_args.chat_template_args}
            options |= self.arguments.chat_template_kwargs or {}
            system_end = turns.system_end(prompt, self.request.messages, options)
        self.recording = Recording(
            store, model, prompt, start, turns.boundaries(prompt), system_end
        )
        self.recording.stops = deque(self._of_all_ranks("its stops", [*self.recording.stops])[0])
        return cache, rest

    def _resume(
        self, store: CheckpointStore, model: Any, prompt: bytes, start: int
    ) -> tuple[Cache, int] | None:
        """Each rank has its own budget, so they go back to a checkpoint that all still have."""
        held = self._of_all_ranks("its checkpoints", store.positions(model, prompt))
        position = max(set.intersection(*map(set, held)), default=0)
        found = store.nearest(model, prompt, at_most=position)
        if found is None or position <= start:
            return None
        conversation, cache = found[0], None
        assert conversation.body is not None
        try:
            checkpoint = conversation.checkpoints[position]
            cache = cache_parts.restore(self.blank_cache(), conversation.body, checkpoint, position)
        except Exception as error:
            store.discard(conversation)
            record(ID, "retried", f"dropped a checkpoint that raised {type(error).__name__}")
        all_restored = all(self._of_all_ranks("a restore", cache is not None))
        return (cache, position) if cache is not None and all_restored else None

    def _of_all_ranks(self, topic: str, value: Any) -> list[Any]:
        peers = peers_of(self.responder)
        return peers.gather(topic, value) if peers else [value]

    def _store(self) -> CheckpointStore:
        held = vars(self.responder.prompt_cache)
        if CHECKPOINTS not in held:
            held[CHECKPOINTS] = new_store(
                getattr(self.responder.cli_args, "prompt_cache_bytes", None)
            )
        store: CheckpointStore = held[CHECKPOINTS]
        return store

    def _turns(self) -> Turns:
        tokenizer = self.tokenizer
        if "_fixserve_turns" not in vars(tokenizer):
            vars(tokenizer)["_fixserve_turns"] = Turns(
                lambda messages, **options: tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True, **options
                ),
                lambda text: tokenizer.encode(text, add_special_tokens=False),
            )
        turns: Turns = vars(tokenizer)["_fixserve_turns"]
        return turns
