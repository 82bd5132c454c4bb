"""Messages are refused or dropped, such as `developer`, a late system message or a cut call.

Finds out what the template renders, and gives it the rest in a form that it takes.
"""

import copy
from functools import partial
from typing import Any

from fixserve import ModuleFix, Proceed
from fixserve.protocol.paths import Body
from fixserve.upstream import LazyModule
from fixserve_patches.mlx.tokenizer_state import tokenizer_state
from fixserve_patches.mlx_lm.adapter import server, upstream
from fixserve_patches.shared.history import content, media, prefill
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import Template
from fixserve_patches.shared.history.tools import fitted_tools, listed_tools

FIX = ModuleFix(__name__, seams=(upstream.SERVER.seam("process_message_content", "messages"),))

_server_module: Any = LazyModule(upstream.SERVER.path)


@FIX.at(server.taken_up)
def _fit_history(job: server.Job) -> None:
    given: list[Any] = job.request.messages
    if job.request.request_type != "chat" or not content.is_well_formed(given):
        return
    sees_images = getattr(job.provider, "processor", None) is not None
    messages = given if sees_images else content.without_images(given, ["tool"])
    _refuse_unreadable_media(messages, sees_images)

    if job.submission.has_prefill:
        messages = prefill.with_end_marked(messages)

    has_tools = bool(job.request.tools)
    findings = tokenizer_state(job.tokenizer).template_findings[has_tools]
    template = Template(partial(_render, job), findings, has_tools)
    tools = fitted_tools(listed_tools(job.request.tools, job.submission.shown_tools), template)
    if tools is not job.request.tools:
        FIX.record("repaired", "fitted a tool to the template")
        job.request = copy.copy(job.request)  # the server reads the types of arguments from its own
        job.request.tools = tools
    messages = fitted(messages, template)
    if messages != given:
        FIX.record("repaired", "fitted a history to the template")
        # The server edits the messages as it reads them.
        job.request.messages = copy.deepcopy([dict(message) for message in messages])


@FIX.around(server.rendering)
def _end_with_the_prefill(
    proceed: Proceed[Any], tokenizer: Any, /, tokenize: bool = True
) -> object:
    job = server.current_job()
    if job is None or not job.submission.has_prefill:
        return proceed()
    text = prefill.cut_at_the_end(proceed(tokenize=False))
    return tokenizer.encode(text, add_special_tokens=False) if tokenize else text


def _refuse_unreadable_media(messages: list[Any], sees_images: bool) -> None:
    for _, part in media.media_in(messages):
        kind = media.kind_of(part)
        if not sees_images or kind != media.IMAGE:
            why = "this model cannot take that on mlx-lm. Remove it, or use mlx-vlm"
            raise media.unreadable(FIX.id, kind, why)


def _render(
    job: server.Job, messages: list[content.Message], tools: list[Body] | None
) -> str | None:
    """Return the prompt that the server would make of these messages, or None if it fails."""
    options = {**job.provider.cli_args.chat_template_args, "tokenize": False}
    try:
        _server_module.process_message_content(messages)
        return job.tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, **options
        )
    except Exception:
        return None
