"""A tool's result that spells a control token, as a template's source does, ends its turn there.

Gives the model that spelling as plain text.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Proceed, current_exchange
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.markup import source_of
from fixserve_patches.llama_cpp.adapter.template import TEMPLATE
from fixserve_patches.llama_cpp.adapter.upstream import Llama, model_of, native
from fixserve_patches.llama_cpp.state import current_request, loaded_model_of
from fixserve_patches.shared.history import content
from fixserve_patches.shared.history.control_tokens import (
    BREAK,
    ControlTokens,
    results_in,
    tokens_of_a_break,
    unescaped,
    without_breaks,
)

FIX = ModuleFix(__name__, serving=True, seams=(*TEMPLATE, model_of))


def _control_tokens_of(llama: Llama) -> ControlTokens:
    loaded = loaded_model_of(llama)
    if loaded.control_tokens is None:
        model = model_of(llama)
        special = []
        added = []
        for token in range(llama.n_vocab()):
            attributes = native.llama_vocab_get_attr(model.vocab, token)
            if attributes & native.LLAMA_TOKEN_ATTR_CONTROL:
                special.append(model.token_get_text(token))
            elif attributes & native.LLAMA_TOKEN_ATTR_USER_DEFINED:
                added.append(model.token_get_text(token))
        loaded.control_tokens = ControlTokens(special, added, source_of(llama))
    return loaded.control_tokens


@FIX.before(upstream.chatting)
def _put_in_breaks(llama: Llama, /, messages: Any) -> Changes:
    # A handler for images tokenizes in native code, where the breaks would stay.
    request = current_request()
    if request is None or upstream.sees_images(llama):
        return None
    messages = request.history or messages
    if not (content.is_well_formed(messages) and results_in(messages)):
        return None
    broken = _control_tokens_of(llama).broken(messages)
    if broken is messages:
        return None
    FIX.record("repaired", "kept a control token in a tool's result as text")
    if request.history:  # chat-history has kept it from the server, and gives it back
        request.history = broken
        return None
    return {"messages": broken}


@FIX.around(upstream.tokenizing)
def _take_out_breaks(proceed: Proceed[list[int]], llama: Llama, /, text: bytes) -> list[int]:
    if current_exchange() is None:
        return proceed()
    prompt = unescaped(text.decode(errors="surrogateescape"))
    if BREAK not in prompt:
        return proceed()
    model = model_of(llama)
    of_a_break = tokens_of_a_break(lambda part: model.tokenize(part.encode(), False, False))
    return without_breaks(proceed(text=prompt.encode(errors="surrogateescape")), of_a_break)
