"""The part of a model's state that is found from its tokenizer alone, once for each."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from fixserve import attached
from fixserve_patches.shared.history.control_tokens import ControlTokens
from fixserve_patches.shared.history.template import Findings
from fixserve_patches.shared.thinking.controls import ThinkingControls
from fixserve_patches.shared.tool_calls.markup import Markup


@dataclass
class TokenizerState:
    """Holds what has been found out about a tokenizer and its chat template.

    None stands for not yet.
    """

    markup: Markup | None = None
    thinking_controls: ThinkingControls | None = None
    control_tokens: ControlTokens | None = None
    # The texts of the tokens that have been asked for.
    token_texts: dict[int, str] = field(default_factory=dict)
    # This is llguidance's `LLTokenizer`.
    vocabulary: Any = None
    # What the template renders, by whether the request has tools.
    template_findings: dict[bool, Findings] = field(default_factory=lambda: defaultdict(Findings))


def tokenizer_state(tokenizer: object) -> TokenizerState:
    """Return the state of a tokenizer, or of a processor that holds the chat template."""
    return attached(tokenizer, "tokenizer", TokenizerState)
