"""The cases of the fixes for agents. Each is written once, for every server that has its fix."""

from fixserve_compat.agents.cases import (
    calls,
    characters,
    chats,
    drafts,
    early_mlx_vlm,
    fields,
    limits,
    messages,
    models,
    prefixes,
    responses,
    silence,
    thinking,
    together,
)

_MODULES = (
    *(messages, responses, chats, limits, models, silence, calls, characters, early_mlx_vlm),
    *(thinking, fields, prefixes, drafts, together),
)
CASES = [case for module in _MODULES for case in module.CASES]
