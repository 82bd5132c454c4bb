"""Finds the best state to start a request from, and plans the checkpoints that it will leave."""

from dataclasses import dataclass
from typing import Any

from fixserve import record
from fixserve_patches.checkpoints.recording import Recording, new_store
from fixserve_patches.checkpoints.store import CheckpointStore
from fixserve_patches.checkpoints.tokens import pack
from fixserve_patches.checkpoints.turns import Turns
from fixserve_patches.mlx_lm import cache_parts, history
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

    def blank_cache(self) -> Cache:
        provider = self.responder.model_provider
        models = (model for model in (provider.model, provider.draft_model) if model is not None)
        return [layer for model in models for layer in caches.make_prompt_cache(model)]

    def improve(self, model: Any, tokens: list[int], cache: Any, rest: Any) -> tuple[Any, Any]:
        """Take upstream's hit, or a checkpoint if that is nearer."""
        store, prompt, start = self._store(), pack(tokens), len(tokens) - len(rest)
        found = store.nearest(model, prompt)
        if found and found[1] > start:
            conversation, position = found
            assert conversation.body is not None
            try:
                checkpoint = conversation.checkpoints[position]
                cache = cache_parts.restore(
                    self.blank_cache(), conversation.body, checkpoint, position
                )
            except Exception as error:
                store.discard(conversation)
                record(ID, "retried", f"dropped a checkpoint that raised {type(error).__name__}")
            else:
                record(ID, "repaired", f"resumed at token {position} in place of {start}")
                history.remember_tokens(cache, tokens[:position])
                start, rest = position, tokens[position:]
        turns = self._turns()
        system_end = None
        if self.request.request_type == "chat":
            options = {"tools": self.request.tools, **self.responder.cli_args.chat_template_args}
            options |= self.arguments.chat_template_kwargs or {}
            system_end = turns.system_end(prompt, self.request.messages, options)
        self.recording = Recording(
            store, model, prompt, start, turns.boundaries(prompt), system_end
        )
        return cache, rest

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
