"""Learns about a model's chat template by having the server render short chats, once for each."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fixserve import ApiError
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.paths import Body, at, objects_in, replaced
from fixserve_patches.llama_server.adapter.instance import forget_instance, instance_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.shared.history.template import TOOLS
from fixserve_patches.shared.thinking.controls import QUESTION, ThinkingControls, learn_controls
from fixserve_patches.shared.tool_calls.markup import Markup, learn_markup
from fixserve_patches.shared.tool_calls.options import function_in

_TRIES = 8
T = TypeVar("T")
# Takes a function that renders a chat and the template's source, and gives what it has found.
_Learn = Callable[[Callable[[Body], str | None], str], T]


@dataclass
class _Learnt:
    """Holds what has been found out about one model's template, by the function that found it."""

    results: dict[object, Any] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


async def markup_of(child: ChildClient, request: GatewayRequest) -> Markup:
    """Return how the model that serves a request writes its reasoning and its calls."""
    return await _learnt(child, request, _learn_markup)


async def controls_of(child: ChildClient, request: GatewayRequest) -> ThinkingControls:
    """Return the controls of thinking of the model that serves a request."""
    return await _learnt(child, request, _learn_controls)


async def takes_tools_as_a_variable(child: ChildClient, request: GatewayRequest) -> bool:
    """Return whether the template's variable `tools` takes the place of a request's own."""
    return await _learnt(child, request, _learn_if_tools_are_a_variable)


def with_tools_to_show(chat: Body, tools: object) -> Body:
    """Return a chat's variables for the template, which shows these tools unless they say."""
    functions = (_as_the_server_shows(function_in(tool)) for tool in objects_in(tools))
    shown = [{"type": "function", "function": function} for function in functions]
    return {"tools": shown, **(chat.get("chat_template_kwargs") or {})}


def _as_the_server_shows(function: Body) -> Body:
    deferred = {"defer_loading": True} if function.get("defer_loading") else {}
    return {
        "name": function.get("name"),
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {},
        **deferred,
    }


def _learn_if_tools_are_a_variable(render_chat: Callable[[Body], str | None], source: str) -> bool:
    loose = [replaced(tool, ("function", "parameters"), {"type": "object"}) for tool in TOOLS]
    usual = render_chat({"messages": QUESTION, "tools": TOOLS})
    chat = {"messages": QUESTION, "tools": loose, "chat_template_kwargs": {"tools": TOOLS}}
    return usual is not None and render_chat(chat) == usual


def _learn_markup(render_chat: Callable[[Body], str | None], source: str) -> Markup:
    def render(messages: list[Body], tools: list[Body] | None) -> str | None:
        if messages[-1]["role"] == "assistant":  # which the server would take for a prefill
            messages = [*messages, {"role": "user", "content": "Go on."}]
        return render_chat({"messages": messages, "tools": tools or []})

    return learn_markup(render, source)


def _learn_controls(render_chat: Callable[[Body], str | None], source: str) -> ThinkingControls:
    def render_with(variables: Body) -> str | None:
        return render_chat({"messages": QUESTION, "chat_template_kwargs": variables})

    return learn_controls(render_with, source)


async def _learnt(child: ChildClient, request: GatewayRequest, learn: _Learn[T]) -> T:
    for _ in range(_TRIES):
        instance = await instance_of(child, request)
        if instance.has_no_model:  # the router will say so
            return learn(lambda chat: None, "")
        learnt = instance.state.get(_Learnt)
        async with learnt.lock:
            if learn not in learnt.results:
                props = await instance.look(child, "/props", request.headers)
                source = at(props, ("chat_template_tool_use",)) or instance.setup.chat_template
                reader = Reader(child, request, blame=False)
                result = await asyncio.to_thread(learn, _for_a_thread(reader), str(source))
                if not reader.is_reliable:
                    forget_instance(request)
                    continue
                learnt.results[learn] = result
        found: T = learnt.results[learn]
        return found
    raise unanswered()


def _for_a_thread(reader: Reader) -> Callable[[Body], str | None]:
    """Return a function with which another thread has the server render a chat."""
    loop = asyncio.get_running_loop()
    return lambda chat: asyncio.run_coroutine_threadsafe(reader.render(chat), loop).result()


def unanswered() -> ApiError:
    """Return the error for a request whose model's template could not be asked about."""
    message = "The server did not answer questions about its chat template. Try again shortly."
    return ApiError(message, status=503, code="server_unavailable")
