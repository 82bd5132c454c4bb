"""Connects mlx-lm's server to the pipeline of hooks."""

from collections.abc import Callable
from functools import partial

from fixserve import ApiError, Exchange, Proceed, ServerFacts, current_exchange
from fixserve.host.activation import pipeline_of, status
from fixserve.host.seams import are_present
from fixserve.journal.reporting import working_on
from fixserve.protocol.translation import PREFILL, SHOWN_IN_THE_HISTORY
from fixserve.serving.http_server import HttpServerAdapter
from fixserve_patches.mlx.adapter.core import Model, mx
from fixserve_patches.mlx.leading_space import leading_space
from fixserve_patches.mlx_lm.adapter import journal, server
from fixserve_patches.mlx_lm.adapter.state import PROCESS, model_state, request_state, submission_of
from fixserve_patches.mlx_lm.adapter.types import GenerationArguments, ModelProvider, Submitted
from fixserve_patches.mlx_lm.adapter.upstream import HANDLER, NAME, new_cache
from fixserve_patches.shared.messages_extras import COUNT_ONLY, CountedError, messages_hooks
from fixserve_patches.shared.read_ahead import READ_AHEAD

_MAX_KNOWN_MODELS = 64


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
        body = exchange.request.body
        names = repr([body.get("model"), body.get("draft_model")])
        known_facts = PROCESS.known_facts
        try:
            _attempt(exchange, run_handler, known_facts.get(names))
        except _StaleFactsError as stale:
            if len(known_facts) >= _MAX_KNOWN_MODELS:
                known_facts.clear()
            known_facts[names] = stale.facts
            _attempt(exchange, run_handler, stale.facts)


def _attempt(exchange: Exchange, run: Callable[[], None], facts: ServerFacts | None) -> None:
    """Run the request hooks with these facts, and then the server's handler."""
    exchange.check(facts or ServerFacts(), record_repairs=facts is not None)
    request_state(exchange).checked_with = facts
    try:
        run()
    except _Escape as escape:
        raise escape.args[0] from None


def _submit(
    proceed: Proceed[Submitted],
    /,
    generation_args: GenerationArguments,
    progress_callback: Callable[..., object] | None = None,
) -> object:
    exchange = current_exchange()
    if exchange is None:
        return proceed()
    _fill_in_submission(generation_args, exchange)
    try:
        return journal.watched(proceed, progress_callback)
    except ApiError as error:
        raise _Escape(error) from None


def _fill_in_submission(arguments: GenerationArguments, exchange: Exchange) -> None:
    body = exchange.request.body
    limit_names = exchange.request.dialect.limit_names
    submission = submission_of(arguments)
    submission.is_from_client = True
    submission.checked_with = request_state(exchange).checked_with
    submission.usage = exchange.usage
    submission.has_limit = any(body.get(name) is not None for name in limit_names)
    submission.counts_only = bool(body.get(COUNT_ONLY))
    submission.reads_ahead = bool(body.get(READ_AHEAD))
    submission.may_wait_for_a_prefix = not (submission.counts_only or submission.reads_ahead)
    submission.has_prefill = bool(body.get(PREFILL))
    submission.shown_tools = body.get(SHOWN_IN_THE_HISTORY)
    submission.may_be_saved = exchange.may_be_saved
    submission.journal_number = working_on.get()


def _check_facts(job: server.Job) -> None:
    """Send a request back to the hooks if they did not know the model that now serves it."""
    if not job.submission.is_from_client:
        return
    facts = facts_of(job.provider)
    if job.submission.checked_with != facts:
        raise _StaleFactsError(facts)


def _end_a_count(job: server.Job) -> None:
    """End a request that asks only for the size of its prompt.

    This is no step of `messages-api`, because that is off on the ranks that have no gateway.
    """
    if job.submission.counts_only:
        raise CountedError(len(job.prompt))


def facts_of(provider: ModelProvider) -> ServerFacts:
    """Return what the hooks may know of the loaded model."""
    sizes = [_vocabulary_size(model) for model in server.models_in(provider)]
    # A draft model gets the same sampler and biases, so the smaller vocabulary counts.
    smallest = min((size for size in sizes if size is not None), default=None)
    context_size = _configured(provider.model, "max_position_embeddings")
    return ServerFacts(vocabulary_size=smallest, context_size=context_size)


def _vocabulary_size(model: Model) -> int | None:
    state = model_state(model)
    if state.vocabulary_size is None:
        try:
            # MLX is lazy, so this computes nothing.
            logits = model(mx.array([[0]]), cache=new_cache(model))
            state.vocabulary_size = logits.shape[-1]
        except Exception:
            return _configured(model, "vocab_size")
    return state.vocabulary_size


def _configured(model: Model | None, name: str) -> int | None:
    """Return an integer from the configuration of a model, or of the language model inside it."""
    for owner in (getattr(model, "language_model", None), model):
        configuration = getattr(owner, "args", None)
        value = getattr(configuration, name, None)
        if isinstance(value, int):
            return value
    return None


ADAPTER = _Adapter(partial(pipeline_of, NAME, messages_hooks(NAME, leading_space)), status)
WRAPS = (
    HANDLER.wrap("do_POST", ADAPTER.do_post),
    HANDLER.wrap("do_GET", ADAPTER.do_get),
    server.submitting(_submit),
)
OPTIONAL_WRAPS = (
    server.taken_up(_check_facts),
    server.tokenized(_end_a_count),
    *journal.WRAPS,
)
