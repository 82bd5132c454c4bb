"""A SIMULATION: a count of forced syncs for a token, which on a GPU would each leave it idle.

It counts the calls that wait for an array, on a CPU, and compares a long reply with a short one.
"""

import metal_probes
import pytest

from fixserve_compat.storage import serving

SHORT, LONG = 2, 18
ASK = [{"role": "user", "content": "Hi"}]
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.1, "temperature": 0.7}


TOOL = {"name": "look", "strict": True, "parameters": {"type": "object", "properties": {}}}
TOOLS = {"tools": [{"type": "function", "function": TOOL}]}
# What a request has, and the reads that may be added to each of its tokens. A strict tool has to
# see each token, since any may start its call.
REQUESTS = [({}, 0), (PENALTIES, 0), (TOOLS | {"tool_choice": "none"}, 0), (TOOLS, 1)]


def reads_for_a_token(lab, model, requests, probe):
    def reads_in(tokens, fields):
        before = file.stat().st_size
        reply = served.ask(ASK, max_tokens=tokens, logprobs=False, **fields)
        assert reply.usage["completion_tokens"] == tokens, reply
        # The server stores a cache after its reply, and takes up the next request after that.
        served.ask(ASK, max_tokens=1, logprobs=False)
        return file.stat().st_size - before

    file, counts = lab.directory / metal_probes.READS, []
    with serving.serve(lab, model, prepare=(probe,)) as served:
        for fields in requests:
            _, short, long = (reads_in(tokens, fields) for tokens in (1, SHORT, LONG))
            counts.append(round((long - short) / (LONG - SHORT), 2))
    return counts


@pytest.mark.parametrize(
    ("server", "kind", "paths"),
    [("mlx-lm", "dense", [{}, {"seed": 1}]), ("mlx-vlm", "dense", [{}])],
)
def test_a_plain_token_adds_no_blocking_read(testbed, server, kind, paths):
    requests = [fields | path for path in paths for fields, _ in REQUESTS]
    with testbed(None, server).unpatched() as bare, testbed(None, server).patched() as fixed:
        model = serving.model_of(bare, kind)
        theirs = reads_for_a_token(bare, model, requests, metal_probes.count_blocking_reads)
        # A pass over a draft has to read its first token, and timing decides if one is made.
        ours = reads_for_a_token(fixed, model, requests, metal_probes.count_reads_of_plain_steps)
    assert min(theirs) >= 1
    added = [patched - unpatched for patched, unpatched in zip(ours, theirs, strict=True)]
    assert added == pytest.approx([reads for _, reads in REQUESTS] * len(paths), abs=0.25)
