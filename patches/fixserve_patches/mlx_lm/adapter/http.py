"""Connects mlx-lm's server to the pipeline of hooks."""

from collections.abc import Callable
from functools import partial

from fixserve import ApiError, Exchange, Proceed, ServerFacts, attached, current_exchange
from fixserve.host.activation import pipeline_of, status
from fixserve.host.seams import are_present
from fixserve.journal.reporting import working_on
from fixserve.serving.http_server import HttpServerAdapter
from fixserve_patches.gateway.apis import COUNT_ONLY, CountedError, stop_hook
from fixserve_patches.mlx.adapter.core import Model, mx
from fixserve_patches.mlx_lm.adapter import journal, server
from fixserve_patches.mlx_lm.adapter.types import GenerationArguments, ModelProvider, Submitted
from fixserve_patches.mlx_lm.adapter.upstream import HANDLER, NAME, new_cache

_MAX_KNOWN_MODELS = 64
_known_facts: dict[str, ServerFacts] = {}


class _StaleFactsError(ApiError):
    """The hooks ran before the model was loaded, and have to run again with its facts."""

    def __init__(self, facts: ServerFacts) -> None:
        super().__init__("The model changed under this request. Send it again.", status=503)
        self.facts = facts


class _Escape(BaseException):
    """Carries an error past the handler, which turns every Exception into a 404."""


class _Adapter(HttpServerAdapter):
    routes = ("/v1/completions", "/v1/chat/completions", "/chat/completions")

    def add_headers(self, handler: object) -> None:
        if are_present([server.add_cors_headers]):
            server.add_cors_headers(handler)()

    def respond(self, exchange: Exchange, run_handler: Callable[[], None]) -> None:
        model = repr([exchange.request.body.get(name) for name in ("model", "draft_model")])
        try:
            _attempt(exchange, run_handler, _known_facts.get(model))
        except _StaleFactsError as stale:
            if len(_known_facts) >= _MAX_KNOWN_MODELS:
                _known_facts.clear()
            _known_facts[model] = stale.facts
            _attempt(exchange, run_handler, stale.facts)


def _attempt(exchange: Exchange, run: Callable[[], None], facts: ServerFacts | None) -> None:
    exchange.check(facts or ServerFacts(), record_repairs=facts is not None)
    submission, request = _submission(exchange), exchange.request
    submission.checked_with, submission.number = facts, working_on.get()
    submission.has_limit = any(request.body.get(n) is not None for n in request.dialect.limit_names)
    submission.may_be_saved = exchange.may_be_saved
    submission.counts_only = bool(request.body.get(COUNT_ONLY))
    try:
        run()
    except _Escape as escape:
        raise escape.args[0] from None


def _submission(exchange: Exchange) -> server.Submission:
    return attached(exchange, "submission", lambda: server.Submission(None, exchange.usage))


def _submit(
    proceed: Proceed[Submitted],
    /,
    generation_args: GenerationArguments,
    progress_callback: Callable[..., object] | None = None,
) -> object:
    if (exchange := current_exchange()) is None:
        return proceed()
    attached(generation_args, "submission", lambda: _submission(exchange))
    try:
        return journal.watched(proceed, progress_callback)
    except ApiError as error:
        raise _Escape(error) from None


def _check_facts(job: server.Job) -> None:
    if job.submission and job.submission.checked_with != (facts := facts_of(job.provider)):
        raise _StaleFactsError(facts)


def _end_a_count(job: server.Job) -> None:
    """Not in `messages-api`, which is off on the ranks that have no gateway."""
    if job.submission and job.submission.counts_only:
        raise CountedError(len(job.prompt))


def facts_of(provider: ModelProvider) -> ServerFacts:
    # A draft model gets the same sampler and biases, so the smaller vocabulary counts.
    models = [model for model in (provider.model, provider.draft_model) if model is not None]
    sizes = [size for model in models if (size := _vocabulary_size(model)) is not None]
    context = _configured(provider.model, "max_position_embeddings")
    return ServerFacts(vocabulary_size=min(sizes, default=None), context_size=context)


def _vocabulary_size(model: Model) -> int | None:
    def measure() -> int:  # MLX is lazy, so this computes nothing
        return model(mx.array([[0]]), cache=new_cache(model)).shape[-1]

    try:
        return attached(model, "vocabulary", measure)
    except Exception:
        return _configured(model, "vocab_size")


def _configured(model: Model | None, name: str) -> int | None:
    for owner in (getattr(model, "language_model", None), model):
        if isinstance(value := getattr(getattr(owner, "args", None), name, None), int):
            return value
    return None


ADAPTER = _Adapter(partial(pipeline_of, NAME, stop_hook(NAME)), status)
_METHODS = (HANDLER.wrap("do_POST", ADAPTER.do_post), HANDLER.wrap("do_GET", ADAPTER.do_get))
WRAPS = (*_METHODS, server.submitting(_submit))
OPTIONAL_WRAPS = (
    server.taken_up(_check_facts),
    server.tokenized(_end_a_count),
    *journal.WRAPS,
)
