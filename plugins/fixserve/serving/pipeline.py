"""The pipeline of request and reply hooks. It runs in the gateway and inside Python servers."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace

from fixserve.errors import ApiError
from fixserve.protocol.chunk import Chunk
from fixserve.protocol.events import Usage
from fixserve.protocol.paths import Body
from fixserve.protocol.request import Request as Request
from fixserve.records import record
from fixserve.upstream import Scoped, T


@dataclass(frozen=True, kw_only=True)
class ServerFacts:
    """Holds what a hook may know of the server. None stands for unknown, or not set."""

    vocabulary_size: int | None = None
    context_size: int | None = None
    penalty_window: int | None = None


class ReplyEditor:
    """Sees one successful reply for a reply hook, and raises ApiError to fail it."""

    def edit(self, chunk: Chunk) -> Iterable[bytes]:
        """Return what to send in place of a whole reply, or of one event of a stream."""
        return [chunk]

    def finish(self) -> Iterable[bytes]:
        """Return what to send once a stream has ended, such as events that were held back."""
        return []


# Returns the body to use, or None to keep it. Raises RequestError to refuse the request.
RequestHook = Callable[[Request, ServerFacts], Body | None]
# Returns None for a reply that it has no interest in, which is then passed on unread.
ReplyHook = Callable[["Exchange"], ReplyEditor | None]


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """The part of a `Fix` that the pipeline runs."""

    id: str
    request_hooks: Sequence[RequestHook] = ()
    reply_hooks: Sequence[ReplyHook] = ()


class Pipeline:
    """The hooks of some fixes, each with the id of its fix."""

    def __init__(self, fixes: Sequence[Hooks], penalty_window: int | None = None) -> None:
        self.request_hooks = [(fix.id, hook) for fix in fixes for hook in fix.request_hooks]
        self.reply_hooks = [(fix.id, hook) for fix in fixes for hook in fix.reply_hooks]
        self.penalty_window = penalty_window


class Exchange:
    """One request and its reply, with all the state that a server's fixes keep of it.

    `request` is as the request hooks have left it. `usage` is what the server's adapter counted.
    A server may turn an exception into a reply of its own, so fixserve's also go into `error`.
    Inside a server, `has_left` tells whether the client has gone, and `cleanup` runs at the end.
    There, the request's state is written to disk only if it `may_be_saved`. In an ASGI server,
    `is_alone` tells whether no other POST is running or waiting.
    """

    def __init__(self, pipeline: Pipeline, request: Request) -> None:
        self._pipeline = pipeline
        self._received = request
        self.request = request
        self._editors: list[tuple[str, ReplyEditor]] = []
        self.usage = Usage()
        self.error: ApiError | None = None
        self.status: int | None = None
        self.is_generating = False
        self.may_be_saved = False
        self.has_left: Callable[[], bool] = lambda: False
        self.is_alone: Callable[[], bool] = lambda: False
        self.cleanup = ExitStack()

    def check(self, facts: ServerFacts, *, record_repairs: bool = True) -> None:
        """Run the request hooks. A second call starts from the request as it came."""
        window = self._pipeline.penalty_window
        if facts.penalty_window is None and window is not None:
            facts = replace(facts, penalty_window=window)
        hooks = self._pipeline.request_hooks
        self.request = run_hooks(hooks, self._received, facts, record_repairs=record_repairs)

    def wants_reply(self) -> bool:
        """Run the reply hooks. If none wants the reply, it need not go through `edit`."""
        self._editors = []
        for fix_id, hook in self._pipeline.reply_hooks:
            if editor := _blaming(fix_id, "reply", hook, self):
                self._editors.append((fix_id, editor))
        return bool(self._editors)

    def edit(self, chunks: Sequence[bytes], *, last: bool = False) -> list[bytes]:
        """Pass a whole reply, or some events of a stream, through each editor."""
        edited = list(chunks)
        for fix_id, editor in self._editors:
            edited = _blaming(fix_id, "reply", self._through, editor, edited, last)
        return edited

    def _through(self, editor: ReplyEditor, chunks: list[bytes], last: bool) -> list[bytes]:
        edited: list[bytes] = []
        for chunk in chunks:
            edited += editor.edit(Chunk.of(chunk, self.request.dialect))
        if last:
            edited += editor.finish()
        return edited

    def as_current(self) -> AbstractContextManager[object]:
        """Make this the `current_exchange` for the length of a `with` block."""
        return _current.set(self)


_current = Scoped[Exchange]()
# The exchange that this task or thread of a server works for, if any.
current_exchange = _current.get


def run_hooks(
    hooks: Iterable[tuple[str, RequestHook]],
    request: Request,
    facts: ServerFacts,
    *,
    record_repairs: bool = True,
) -> Request:
    """Pass a request through each (fix id, hook) in turn, and record what they did."""
    for fix_id, hook in hooks:
        body = _blaming(fix_id, "request", hook, request, facts)
        if body is None:
            continue
        changed = _changed_keys(request.body, body) if record_repairs else []
        if changed:
            record(fix_id, "repaired", f"rewrote {changed}")
        request = request.with_body(body)
    return request


def _blaming(fix_id: str, kind: str, run: Callable[..., T], *arguments: object) -> T:
    """Call a fix's hook, and name that fix if the hook refuses the request or raises."""
    try:
        return run(*arguments)
    except ApiError as error:
        record(fix_id, "refused", f"bad {error.param or kind}")
        raise
    except Exception as error:
        cause = f"The {kind} hook of {fix_id} raised {type(error).__name__}"
        record(fix_id, "refused", cause)
        remedy = f"Report it, or start the server with --disable {fix_id}."
        raise ApiError(f"{cause}. {remedy}", code="hook_failed") from error


def _changed_keys(before: Body, after: Body) -> list[str]:
    pairs = ((key, before.get(key, ...), after.get(key, ...)) for key in {*before, *after})
    return sorted(key for key, old, new in pairs if old is not new and old != new)
