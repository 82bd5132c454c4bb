"""Cases with parameters that the server ignores, or that abort it."""

from functools import partial

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.llama_server.serving import serve
from fixserve_compat.workloads.choices import gives_n_choices
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import APPLE, refused


def other_spellings(lab: Lab) -> Evidence:
    """Requests have mlx-lm's name for the repetition penalty, or a stop string without a list."""
    body = {"max_tokens": 2, "temperature": 0, "logit_bias": {str(APPLE): 100}}
    with serve(lab) as server:
        yield Check.equal("the bias works", server.complete("apple", **body).text, " apple apple")
        reply = server.complete("An apple", repetition_penalty=1000, **body)
        yield Check("the penalty bars the word", reply.ok and "apple" not in reply.text, str(reply))
        yield Check.equal("the stop cuts it", server.complete("Hi", stop="le", **body).text, " app")


def unknown_mirostat(lab: Lab) -> Evidence:
    """Requests name other versions of Mirostat than the two that exist."""
    body = {"max_tokens": 1, "logit_bias": {str(APPLE): 100}}
    with serve(lab) as server:
        for version in (2, 3, -1, 1e30):
            reply = server.complete("Hi", mirostat=version, **body)
            yield Check(f"mirostat {version} is served", reply.text == " apple", str(reply))
        yield Check.equal("restarts", restarts(server), 0)


def samplers_against_a_grammar(lab: Lab) -> Evidence:
    """Requests have sampler settings with which a token wins that the grammar bars."""
    body = {"max_tokens": 4, "seed": 1, "grammar": 'root ::= " fig"+'}
    with serve(lab) as server:
        reply = server.complete("fig fig fig.", repeat_penalty=0, **body)
        yield Check("repeat_penalty 0 is off", reply.ok and " fig" in reply.text, str(reply))
        for name in ("repeat_penalty", "typical_p"):
            reply = server.complete("fig fig fig.", **body, **{name: -7.5})
            yield refused(f"a negative {name} gets 400", reply, name)
        yield Check.equal("restarts", restarts(server), 0)


def window_beyond_the_context(lab: Lab) -> Evidence:
    """The server allocates what is asked for. This asks for 400 MB, and a client could for 8 GB."""
    with serve(lab) as server:
        for name in ("repeat_last_n", "dry_penalty_last_n"):
            body = {"prompt": "Hi", "n_predict": 0, "repeat_penalty": 1.1, "dry_multiplier": 0.8}
            reply = server.post("/completion", body | {name: 10**8}).events[0]
            window = reply.get("generation_settings", {}).get(name)
            yield Check.equal(f"{name} is cut to the context", window, 4096)


def several_choices(lab: Lab) -> Evidence:
    """Chats ask two slots for `n` choices, streamed and not."""
    with serve(lab, "-np", 2) as server:
        chat = [{"role": "user", "content": "Hi"}]
        yield from gives_n_choices(partial(server.chat, chat))


CASES = [
    Case("llama-server.request-checks", other_spellings),
    Case("llama-server.request-checks", unknown_mirostat),
    Case("llama-server.request-checks", samplers_against_a_grammar),
    Case("llama-server.request-checks", window_beyond_the_context),
    Case("llama-server.choices", several_choices),
]
