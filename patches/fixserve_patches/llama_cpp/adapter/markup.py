"""What a model's own template shows of its markup."""

from functools import partial

from fixserve import attached
from fixserve_patches.llama_cpp.adapter.template import render
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.shared.tool_calls.markup import Markup, learn_markup

_PROMPT_END = 16


def markup_of(llama: Llama) -> Markup:
    name = str(llama.chat_format).removeprefix("chat_template.").removeprefix("default")
    source = llama.metadata.get(f"tokenizer.chat_template.{name}".rstrip("."), "")
    return attached(llama, "markup", lambda: learn_markup(partial(render, llama), source))


def end_of(llama: Llama, prompt: list[int]) -> str:
    return llama.detokenize(prompt[-_PROMPT_END:], special=True).decode(errors="replace")
