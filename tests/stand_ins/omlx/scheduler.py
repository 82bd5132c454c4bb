"""Calls mlx-lm as the app does: it reads the prompt itself, and inserts only the last token."""

from mlx_lm.sample_utils import make_logits_processors

from fixserve_compat.mlx_lm.inside.driver import Host, prefilled


class Scheduler:
    def __init__(self, model):
        self.model = model

    def _do_external_prefill(self, request, tokens):
        return prefilled(self.model, tokens)

    def _build_sampler_and_processors(self, sampling_params, request=None):
        return None, make_logits_processors(**sampling_params)

    def first_token(self, request, liked, every=1):
        """With `every` over 1, the prefill is sparse."""
        settings = {"logit_bias": {liked: 50.0}, "presence_penalty": request.presence_penalty}
        _, processors = self._build_sampler_and_processors(settings, request)
        *start, last = request.prompt_token_ids
        host, cache = Host(self.model), self._do_external_prefill(request, start[::every])
        uid = host.insert([last], 1, caches=cache, logits_processors=processors)
        host.finish()
        return host.output[uid][0]
