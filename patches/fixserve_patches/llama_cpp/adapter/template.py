"""Renders a chat as the server would, and goes no further."""

from contextlib import AbstractContextManager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from fixserve import Namespace, Scoped, temporarily
from fixserve.protocol.paths import Body
from fixserve.seam import WrapStage
from fixserve.upstream import Attribute
from fixserve_patches.llama_cpp.adapter.upstream import LLAMA, Llama, sees_images

_FORMATS = Namespace("llama_cpp.llama_chat_format")
_handlers_of: Attribute[dict[object, Any]] = LLAMA.attribute("_chat_handlers")
TEMPLATE = (_handlers_of, _FORMATS.seam("get_chat_completion_handler"), *LLAMA.seams_of(Llama))

_FORMATTER = _FORMATS / "Jinja2ChatFormatter"
_template_of: Attribute[Any] = _FORMATTER.attribute("_environment")
# A template of the GGUF's is rendered here.
formatting = WrapStage(_FORMATTER.seam("__call__"), needs=[_template_of])
# A trial rendering has these variables, in place of its request's.
trial_variables = Scoped[Body]()


def with_variables(formatter: object, variables: Body) -> AbstractContextManager[None]:
    """Have a formatter give its template these variables. Older releases pass none on."""
    template = _template_of(formatter)
    stand_in = SimpleNamespace(render=lambda **own: template.render(**{**own, **variables}))
    return temporarily(formatter, "_environment", stand_in)


class _RenderedError(Exception):
    """Carries the rendered prompt out of a chat handler."""


class _StopsAtThePrompt:
    """Stands in for the model. A handler's first use of it is to tokenize the prompt."""

    def tokenize(self, text: bytes, **options: object) -> None:
        """Stop the handler, and hand out the prompt."""
        raise _RenderedError(text.decode())


def has_own_template(llama: Llama) -> bool:
    """Return whether chats go through a template of the GGUF's, and not a built-in format."""
    return llama.chat_handler is None and llama.chat_format in _handlers_of(llama)


def reads_only_text(llama: Llama) -> bool:
    """Return whether the model is known to take no media. A program's own handler may take any."""
    if llama.chat_handler is None:
        return True
    return is_upstreams_handler(llama) and not sees_images(llama)


def is_upstreams_handler(llama: Llama) -> bool:
    """Return whether the model has a chat handler that comes with llama-cpp-python."""
    return getattr(llama.chat_handler, "__module__", None) == _FORMATS.path


def render(
    llama: Llama, messages: list[Body], tools: list[Body] | None, variables: Body | None = None
) -> str | None:
    """Return a chat's prompt, or None if the template fails on it.

    It is also None for a handler that does more than render, as those for images do.
    """
    if llama.chat_handler is not None:
        return None
    try:
        built_in = import_module(_FORMATS.path).get_chat_completion_handler
        handler = _handlers_of(llama).get(llama.chat_format) or built_in(llama.chat_format)
        with trial_variables.set(variables or {}):
            handler(llama=_StopsAtThePrompt(), messages=messages, tools=tools)
    except _RenderedError as rendered:
        return str(rendered)
    except Exception:
        return None
    return None
