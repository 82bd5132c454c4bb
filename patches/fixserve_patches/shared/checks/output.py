"""Checks the parameters that shape the reply."""

from typing import Any

from fixserve import Request, ServerFacts
from fixserve_patches.shared.checks.fields import MAX_INT, Fields, is_number

MAX_TOP_LOGPROBS = 20


def check_output(request: Request, facts: ServerFacts) -> dict[str, Any]:
    fields = Fields(request.body)
    for name in ("max_tokens", "max_completion_tokens"):
        limit = fields.integer(name, 1, 2**63, minus_one="no limit")
        if limit == -1:
            fields.body[name] = facts.context_size or MAX_INT
    fields.boolean("stream")
    options = fields.typed("stream_options", dict, "an object")
    if options is not None:
        include_usage = options.get("include_usage") not in (None, 0, "false")
        fields.body["stream_options"] = options | {"include_usage": include_usage}
    _check_stop(fields)
    _check_logprobs(fields)
    return fields.body


def _check_stop(fields: Fields) -> None:
    stop = fields.get("stop")
    if stop is None:
        return
    words = [stop] if isinstance(stop, str) else stop
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        fields.refuse("stop", "a string or a list of strings")
    if "" in words:
        fields.body["stop"] = [word for word in words if word]


def _check_logprobs(fields: Fields) -> None:
    if is_number(fields.get("logprobs")):  # the spelling of /v1/completions
        count = fields.integer("logprobs", 0, MAX_TOP_LOGPROBS)
        fields.body["logprobs"] = True
        if fields.get("top_logprobs") is None:
            fields.body["top_logprobs"] = count
    fields.typed("logprobs", bool, f"true, false, or a count from 0 to {MAX_TOP_LOGPROBS}")
    if fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS, minus_one="none") in (0, -1):
        fields.drop("top_logprobs")
