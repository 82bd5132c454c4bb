"""Cases that check that a reply's text and log-probabilities are what the model wrote."""

from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, Reply
from fixserve_compat.mlx_lm.inside.detokenizers import misread_characters
from fixserve_compat.mlx_lm.serving import PATHS, serve
from fixserve_compat.workloads.requests import require

_ALTERNATIVES = 5


def _entries_are_right(name: str, reply: Reply, plain: Reply) -> Evidence:
    """Compare a reply with top_logprobs to the same one with only logprobs."""
    yield Check.equal(f"{name}: each entry names the written token", reply.tokens, plain.tokens)
    gaps = [
        abs(entry["logprob"] - right["logprob"])
        for entry, right in zip(reply.logprobs, plain.logprobs, strict=False)
    ]
    yield Check(f"{name}: with that token's logprob", max(gaps, default=1) < 1e-3, str(gaps))
    lists = [[top["logprob"] for top in entry["top_logprobs"]] for entry in reply.logprobs]
    in_order = [sorted(values, reverse=True) for values in lists]
    yield Check.equal(f"{name}: the likeliest comes first", lists, in_order)


def top_logprobs_name_the_written_token(lab: Lab) -> Evidence:
    """Chats and completions take both paths. A sampled token is seldom among the likeliest."""
    settings: dict[str, dict[str, Any]] = {
        path: {"temperature": 0, **PATHS[path]} for path in PATHS
    }
    settings["sampled"] = {"temperature": 1.5, "seed": 3}
    chat = [{"role": "user", "content": "Hi"}]
    with serve(lab) as server:
        for ask, prompt in ((server.complete, "Hello there"), (server.chat, chat)):
            for name, body in settings.items():
                plain = require(ask(prompt, max_tokens=6, logprobs=True, **body))
                reply = require(ask(prompt, max_tokens=6, top_logprobs=_ALTERNATIVES, **body))
                yield from _entries_are_right(f"{ask.__name__}, {name}", reply, plain)
                if lab.patched:  # the bare server's streams have no logprobs
                    body = {**body, "stream": True, "top_logprobs": _ALTERNATIVES}
                    reply = require(ask(prompt, max_tokens=6, **body))
                    yield from _entries_are_right(f"{ask.__name__}, {name}, stream", reply, plain)


def every_byte(lab: Lab) -> Evidence:
    """The three detokenizers of the library get every byte that text can hold."""
    package = lab.environment.server.name.replace("-", "_")
    for kind, misread in lab.call(misread_characters, package).items():
        yield Check.equal(f"the {kind} detokenizer misreads nothing", misread, [])


CASES = [
    Case("mlx-lm.own-top-logprobs", top_logprobs_name_the_written_token),
    Case("mlx-lm.nul-characters", every_byte),
]
