"""The state that llama-cpp-python's fixes keep for a request, a model and the process.

What the adapter knows of a model's context is in `adapter/context_state.py`.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakSet

from fixserve import Exchange, attached, current_exchange
from fixserve_patches.llama_cpp.adapter.markup import learn_markup_of
from fixserve_patches.shared.disk.pauses import Pauses
from fixserve_patches.shared.drafts.policy import DraftPolicy
from fixserve_patches.shared.history.template import Findings

if TYPE_CHECKING:
    from fixserve.protocol.paths import Body
    from fixserve_patches.llama_cpp.adapter.upstream import Llama
    from fixserve_patches.llama_cpp.fixes.checkpoint_rescue.context_switcher import ContextSwitcher
    from fixserve_patches.llama_cpp.fixes.constraints.guided_reply import GuidedReply
    from fixserve_patches.llama_cpp.fixes.constraints.other_formats import OtherFormat
    from fixserve_patches.llama_cpp.fixes.disk_cache.context_cache import ContextCache
    from fixserve_patches.llama_cpp.fixes.memory_budget.sharing import MemoryBudget
    from fixserve_patches.shared.checkpoints.store import CheckpointStore
    from fixserve_patches.shared.checkpoints.turns import Turns
    from fixserve_patches.shared.history.content import Message
    from fixserve_patches.shared.history.control_tokens import ControlTokens
    from fixserve_patches.shared.loops.watch import LoopWatch
    from fixserve_patches.shared.thinking.closing import ThoughtCloser
    from fixserve_patches.shared.thinking.controls import ThinkingControls
    from fixserve_patches.shared.tool_calls.chat_editor import ChatEditor
    from fixserve_patches.shared.tool_calls.markup import Markup


@dataclass
class RunningReply:
    """The tokens so far of a reply that may have a thought, and the closer of that."""

    closer: ThoughtCloser
    tokens: list[int] = field(default_factory=list)


@dataclass
class RequestState:
    """Holds what the fixes keep for one request to the server."""

    # chat-history: the messages that were taken past the server's validation.
    history: list[Message] | None = None
    # These are the tools in the form that the template needs, if that is another.
    tools_for_template: list[Body] | None = None

    # thinking-controls
    template_variables: Body = field(default_factory=dict)
    thinking_budget: int | None = None
    reply: RunningReply | None = None

    # loop-guard: its id, if it wants a thought closed that loops, and its watch on the reply.
    loop_fix: str | None = None
    loop_watch: LoopWatch | None = None
    has_looped: bool = False

    # tool-calls: the editor of the reply, and the markup if the model's own template is in use.
    editor: ChatEditor | None = None
    markup: Markup | None = None
    # The tokens of that markup, which the server would leave out of the reply's text.
    markup_tokens: frozenset[int] = frozenset()

    # constraints: the first is for the model's own template, and the second for any other format.
    guided_reply: GuidedReply | None = None
    other_format: OtherFormat | None = None


@dataclass
class LoadedModel:
    """Holds what the fixes keep for one `Llama`. Nothing here may keep the `Llama` alive."""

    # These facts are found when a fix first needs them.
    identity: str | None = None
    markup: Markup | None = None
    markup_tokens: frozenset[int] | None = None
    thinking_controls: ThinkingControls | None = None
    control_tokens: ControlTokens | None = None
    grammar_vocabulary: object | None = None
    turns: Turns | None = None
    # What the template renders, by whether the chat has tools.
    template_findings: dict[bool, Findings] = field(default_factory=lambda: defaultdict(Findings))

    draft_policy: DraftPolicy = field(default_factory=DraftPolicy)

    # Each of these is None if its fix is off, or does not apply to this model.
    switcher: ContextSwitcher | None = None
    disk_cache: ContextCache | None = None
    budget: MemoryBudget | None = None

    @property
    def checkpoint_store(self) -> CheckpointStore | None:
        """The checkpoints in memory, if the model takes any."""
        return self.switcher.store if self.switcher else None

    def free_bytes(self) -> int:
        """Return what the memory budget has left for a copy of the context."""
        return self.budget.free_bytes(self.checkpoint_store) if self.budget else sys.maxsize


@dataclass(frozen=True)
class ProcessState:
    """Holds what the fixes keep for all models of this process."""

    # The pauses between the requests to any model.
    pauses: Pauses = field(default_factory=Pauses)
    open_disk_caches: WeakSet[ContextCache] = field(default_factory=WeakSet)
    # The grammars that upstream has made of a tool's schema.
    tool_grammars: WeakSet[object] = field(default_factory=WeakSet)


PROCESS = ProcessState()


def request_state_of(exchange: Exchange) -> RequestState:
    """Return the state of a request."""
    return attached(exchange, "request", RequestState)


def current_request() -> RequestState | None:
    """Return the state of the request that is being served, or None in a program's own call."""
    exchange = current_exchange()
    return request_state_of(exchange) if exchange else None


def loaded_model_of(llama: Llama) -> LoadedModel:
    """Return the state of a model."""
    return attached(llama, "loaded_model", LoadedModel)


def markup_of(llama: Llama) -> Markup:
    """Return the markup that a model's own template writes."""
    model = loaded_model_of(llama)
    if model.markup is None:
        model.markup = learn_markup_of(llama)
    return model.markup
