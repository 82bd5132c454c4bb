"""Messages are refused or dropped, such as `developer`, a late system message or a cut call.

Finds out what the template renders, and gives it the rest in a form that it takes.
"""

import copy
from typing import Any

from fixserve import ModuleFix, attached
from fixserve.protocol.paths import Body
from fixserve.upstream import LazyModule
from fixserve_patches.mlx_lm.adapter import server, upstream
from fixserve_patches.shared.history import content, media
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import Findings, Template

FIX = ModuleFix(__name__, seams=(upstream.SERVER.seam("process_message_content", "messages"),))

_server: Any = LazyModule(upstream.SERVER.path)


@FIX.at(server.taken_up)
def _fit(job: server.Job) -> None:
    def render(messages: list[content.Message], tools: list[Body] | None) -> str | None:
        options = {**job.provider.cli_args.chat_template_args, "tokenize": False}
        try:
            _server.process_message_content(messages)
            return job.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, **options
            )
        except Exception:
            return None

    given: list[Any] = job.request.messages
    if job.request.request_type != "chat" or not content.is_well_formed(given):
        return
    sees_images = getattr(job.provider, "processor", None) is not None
    messages = given if sees_images else content.without_images(given, ["tool"])
    for _, part in media.media_in(messages):
        if not sees_images or media.kind_of(part) != media.IMAGE:
            why = "this model cannot take that on mlx-lm. Remove it, or use mlx-vlm"
            raise media.unreadable(FIX.id, media.kind_of(part), why)
    has_tools = bool(job.request.tools)
    findings = attached(job.tokenizer, f"findings_{has_tools}", Findings)
    if (messages := fitted(messages, Template(render, findings, has_tools))) != given:
        FIX.record("repaired", "fitted a history to the template")
        job.request.messages = copy.deepcopy([*map(dict, messages)])  # the server edits them
