"""The state that the fixes keep of a request, of a model and of the process.

Each kind is a dataclass with one accessor, and lives as long as the object that it is kept for.
The generation thread's part of a request's state is `server.Job`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from fixserve import Exchange, ServerFacts, attached
from fixserve.protocol.events import Usage
from fixserve_patches.mlx.adapter.core import Array, Cache, Sampler
from fixserve_patches.mlx_lm.adapter import types
from fixserve_patches.mlx_lm.adapter.checkpoint_size import CheckpointSize
from fixserve_patches.mlx_lm.adapter.rank_connections import Peers
from fixserve_patches.shared.checkpoints.recording import Recording
from fixserve_patches.shared.checkpoints.store import CheckpointStore
from fixserve_patches.shared.checkpoints.turns import Turns
from fixserve_patches.shared.constraints.plan import OutputConstraints
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.drafts.policy import DraftPolicy
from fixserve_patches.shared.memory.admission import Admission
from fixserve_patches.shared.pacing import Pace
from fixserve_patches.shared.sampling_defaults import Values
from fixserve_patches.shared.thinking.options import ThinkingOptions
from fixserve_patches.shared.tool_calls.options import ToolOptions

# The request


@dataclass
class RequestState:
    """Holds what the fixes know of a request in its handler's thread."""

    # The facts that the request hooks were given, or None if the model's were not known yet.
    checked_with: ServerFacts | None = None
    # The server's `APIHandler`.
    handler: Any = None
    has_sent_role: bool = False
    # The tokens of a stream whose logprobs the client still lacks.
    unsent_logprobs: list[types.Response] = field(default_factory=list)
    # Takes a finish reason, and returns the text, reasoning and tool calls that are yet to be sent.
    take_unsent_fields: Callable[[str | None], dict[str, object]] | None = None


def request_state(exchange: Exchange) -> RequestState:
    """Return the state of the request that this exchange serves."""
    return attached(exchange, "request", RequestState)


@dataclass
class Submission:
    """The part of a request's state that goes to the generation thread with its arguments.

    Other ranks are sent a pickled copy.
    """

    # This stays False where a program calls the server's generator itself, and no hook has run.
    is_from_client: bool = False
    checked_with: ServerFacts | None = None
    usage: Usage = field(default_factory=Usage)
    # Whether the request limits the length of its reply.
    has_limit: bool = True
    # Whether it asks only for the size of its prompt.
    counts_only: bool = False
    # Whether it asks only to have its prompt read, up to the user's next message.
    reads_ahead: bool = False
    # Whether it may yet wait for another request to read the prefix that they share.
    may_wait_for_a_prefix: bool = False
    # Whether its KV cache may be written to disk.
    may_be_saved: bool = False
    journal_number: int | None = None
    constraints: OutputConstraints | None = None
    # This stays None for any request but a client's chat.
    thinking: ThinkingOptions | None = None
    tool_options: ToolOptions = field(default_factory=ToolOptions)
    # The fix that wants a thought closed if it loops.
    loop_fix: str | None = None
    # Whether the model is to go on with the chat's last message.
    has_prefill: bool = False
    # The names of the tools that the chat's history describes.
    shown_tools: object = None
    # The names of the fields for which a client's request has a value.
    given_fields: frozenset[str] | None = None
    # The request's fields that set the presence and frequency penalties.
    penalties: dict[str, Any] = field(default_factory=dict)
    # An exchange cannot be pickled, so this stays None on a server of several ranks.
    exchange: Exchange | None = None
    # What the first rank tells the others about this attempt at the request.
    rank_orders: Any = None


def submission_of(arguments: types.GenerationArguments) -> Submission:
    """Return the state that goes with these arguments, and with the copies that are made later."""
    return attached(arguments, "submission", Submission)


# The model


@dataclass
class ModelState:
    """Holds what the fixes know of a loaded model and its tokenizer.

    None stands for not yet known.
    """

    vocabulary_size: int | None = None
    # This one stays None if the model's files do not tell it.
    context_size: int | None = None
    has_read_context_size: bool = False
    # Whether the model's answer depends on how its prompt is cut, so that no cache may be used.
    needs_cold_runs: bool | None = None
    # The name, size and time of each of its adapter's files.
    adapter_files: set[tuple[str, int, int]] | None = None
    # For a group size and a number of bits, whether each layer's cache has to stay unquantised.
    unquantisable_layers: dict[tuple[int, int], list[bool]] = field(default_factory=dict)
    sampling_defaults: Values | None = None
    can_draft: bool | None = None
    draft_policy: DraftPolicy = field(default_factory=DraftPolicy)
    turns: Turns | None = None
    checkpoint_size: CheckpointSize | None = None
    # These two stay None for a model that gets no disk cache, or no memory budget.
    cache_files: CacheFiles | None = None
    admission: Admission | None = None
    has_opened_cache_files: bool = False
    has_measured_memory: bool = False


def model_state(model: object) -> ModelState:
    """Return the state of a model, or a blank one if `model` is None."""
    if model is None:
        return ModelState()
    return attached(model, "mlx_lm_model", ModelState)


class RecordedRow(NamedTuple):
    """A row that takes checkpoints, with the places where upstream itself ends a segment of it."""

    recording: Recording
    segment_ends: set[int]


@dataclass
class BatchState:
    """Holds what the fixes know of a `BatchGenerator`, which a program may use by itself too."""

    # Whether prompts of unequal length may be padded. This is None until it is first asked.
    can_pad: bool | None = None
    # The pace of the prompts that are being read beside a reply.
    pace: Pace | None = None
    # Both are by the uid of the row.
    prompts: dict[int, list[int]] = field(default_factory=dict)
    recorded_rows: dict[int, RecordedRow] = field(default_factory=dict)


def batch_state(generator: types.BatchGenerator) -> BatchState:
    """Return the state of a batch generator."""
    return attached(generator, "mlx_lm_batch", BatchState)


# The process


@dataclass
class ServerState:
    """Holds what the fixes know of a server, whichever model it has loaded."""

    # This stays None on a rank that is alone or cannot reach the others.
    peers: Peers | None = None
    has_looked_for_peers: bool = False
    # The files of each adapter, and the cache files of each model, as of their latest load.
    adapter_files: dict[str, set[tuple[str, int, int]]] = field(default_factory=dict)
    cache_files: dict[object, CacheFiles] = field(default_factory=dict)
    # The handlers of the requests that are being answered.
    handlers: set[types.Handler] = field(default_factory=set)
    # Returns why the server cannot generate, or None while all is well.
    health_problem: Callable[[], str | None] = lambda: None


def server_state(server: types.ResponseGenerator) -> ServerState:
    """Return the state of the server that this generator belongs to."""
    return attached(server, "server", ServerState)


@dataclass(eq=False)
class StoredEntry:
    """An entry of the server's store, under its `model` and its `key`. `tokens` is that, packed."""

    model: object
    key: list[int]
    tokens: bytes
    nbytes: int
    # The tick of the store's clock at which it was last used.
    used: int


@dataclass
class StoreState:
    """Holds what goes with a store of prompt caches, and so is freed when the server drops that."""

    checkpoints: CheckpointStore | None = None
    entries: list[StoredEntry] = field(default_factory=list)
    clock: Iterator[int] = field(default_factory=count)


def store_state(store: object) -> StoreState:
    """Return the state of an `LRUPromptCache`."""
    return attached(store, "store", StoreState)


@dataclass
class ProcessState:
    """Holds what the fixes keep where upstream's call passes no object that could hold it."""

    # The facts of each model that requests have named, with its draft model.
    known_facts: dict[str, ServerFacts] = field(default_factory=dict)
    # By the id of each layer that drafts are being written to: a function that takes back tokens.
    rewinders: dict[int, Callable[[Cache, int], int]] = field(default_factory=dict)
    # By the id of each row's logprobs in the latest step: those, and how many its request lists.
    wanted_top_logprobs: dict[int, tuple[Array, int]] = field(default_factory=dict)
    # By the id of a host's sampler: the wrapper that widens its token ids.
    widened_samplers: WeakValueDictionary[int, Sampler] = field(default_factory=WeakValueDictionary)


PROCESS = ProcessState()
