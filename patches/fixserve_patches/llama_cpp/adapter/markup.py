"""Finds what a model's own template shows of its markup for reasoning and tool calls."""

from functools import partial

from fixserve_patches.llama_cpp.adapter.template import render
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.shared.tool_calls.markup import Markup, learn_markup

_PROMPT_END_TOKENS = 16


def learn_markup_of(llama: Llama) -> Markup:
    """Find a model's markup by rendering short chats."""
    return learn_markup(partial(render, llama), source_of(llama))


def source_of(llama: Llama) -> str:
    """Return the source of the model's own template, if that is in use."""
    name = str(llama.chat_format).removeprefix("chat_template.").removeprefix("default")
    return llama.metadata.get(f"tokenizer.chat_template.{name}".rstrip("."), "")


def text_of(llama: Llama, tokens: list[int]) -> str:
    """Return the text of some tokens, with the special ones spelt out."""
    return llama.detokenize(tokens, special=True).decode(errors="replace")


def end_of(llama: Llama, prompt: list[int]) -> str:
    """Return the text of a prompt's last tokens, which shows how the template opens the reply."""
    return text_of(llama, prompt[-_PROMPT_END_TOKENS:])
