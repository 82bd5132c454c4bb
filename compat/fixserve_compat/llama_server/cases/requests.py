"""Parameters that the server ignores, or that abort it."""

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.killing import restarts
from fixserve_compat.llama_server.serving import serve
from fixserve_compat.workloads import APPLE


def other_spellings(lab: Lab) -> Evidence:
    """mlx-lm's name for the repetition penalty, and one stop string without a list."""
    body = {"max_tokens": 2, "temperature": 0, "logit_bias": {str(APPLE): 100}}
    with serve(lab) as server:
        yield Check.equal("the bias works", server.complete("apple", **body).text, " apple apple")
        reply = server.complete("An apple", repetition_penalty=1000, **body)
        yield Check("the penalty bars the word", reply.ok and "apple" not in reply.text, str(reply))
        yield Check.equal("the stop cuts it", server.complete("Hi", stop="le", **body).text, " app")


def unknown_mirostat(lab: Lab) -> Evidence:
    """There are two versions of that sampler."""
    body = {"max_tokens": 1, "logit_bias": {str(APPLE): 100}}
    with serve(lab) as server:
        for version in (2, 3, -1, 1e30):
            reply = server.complete("Hi", mirostat=version, **body)
            yield Check(f"mirostat {version} is served", reply.text == " apple", str(reply))
        yield Check.equal("restarts", restarts(server), 0)


CASES = [Case("llama-server.request-checks", run) for run in (other_spellings, unknown_mirostat)]
