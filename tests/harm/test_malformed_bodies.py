"""No malformed body ends the gateway or llama-server. Schemas and grammars have their own tests."""

import copy
import json
import math
import random

import pytest

from fixserve.protocol.openai import tool_call
from fixserve.protocol.paths import replaced
from fixserve_compat.llama_server.serving import TOOLS_FLAGS, image_flags, serve
from fixserve_compat.workloads.images import data_url, stripes
from fixserve_compat.workloads.killing import restarts

pytestmark = pytest.mark.full

NUMBERS = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 0.5, -0.5, 1e-40, 1e38, -1e38, 1e300]
NUMBERS += [49152, 2**31 - 1, 2**31, 2**32, 2**63]
OTHERS = [None, True, "", "x", "\ud800", "\0", "9" * 5000, [], {}, [None], [[]], [{}], [""], ["x"]]
OTHERS += [[-1], [2**31 - 1], [49152], [[-1, 1]], [[49152, 1e38]], {"-1": 1}, {"49152": 1}]
OTHERS += [{"5": 1e300}, [{"id": 5, "scale": 1}], [1, "x", [2]], {"type": "x"}, {"type": []}]
DEEP = []
for _ in range(120):
    DEEP = [DEEP]
VALUES = [*NUMBERS, *OTHERS, 10**400, math.inf, math.nan, DEEP]
VALUES += ["[" * 100_000, '{"a":' * 50_000 + "1" + "}" * 50_000]

_OPTIONS = """
model stream stream_options n n_cmpl n_predict max_tokens max_completion_tokens max_output_tokens
n_keep n_discard n_indent n_probs n_cache_reuse min_keep id_slot seed stop stop_sequences
temperature dynatemp_range dynatemp_exponent top_k top_p min_p top_n_sigma typical_p
xtc_probability xtc_threshold repeat_last_n repeat_penalty repetition_penalty
repetition_context_size presence_penalty frequency_penalty dry_multiplier dry_base
dry_allowed_length dry_penalty_last_n dry_sequence_breakers mirostat mirostat_tau mirostat_eta
adaptive_target adaptive_decay samplers backend_sampling logit_bias logprobs top_logprobs
post_sampling_probs ignore_eos cache_prompt t_max_predict_ms lora response_fields return_tokens
return_progress timings_per_token echo preserved_tokens chat_format chat_parser generation_prompt
chat_template_kwargs reasoning_format reasoning_effort reasoning thinking thinking_budget_tokens
reasoning_budget_tokens reasoning_budget_start_tag reasoning_budget_end_tag add_generation_prompt
parallel_tool_calls parse_tool_calls tool_choice metadata store previous_response_id extra_params
speculative.n_max speculative.n_min speculative.type
"""
OPTIONS = _OPTIONS.split()
# Some options are read only by a sampler that is on.
SAMPLERS = [
    {},
    {"mirostat": 1},
    {"mirostat": 2},
    {"dry_multiplier": 0.8, "repeat_penalty": 1.1, "xtc_probability": 0.9, "typical_p": 0.9},
    {"dynatemp_range": 0.5, "top_n_sigma": 1, "n_probs": 2},
    {"samplers": ["top_k", "adaptive_p"], "adaptive_target": 0.5},
]

PICTURE = data_url(stripes(1))
TOOL = {"name": "look", "description": "Looks."}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PICTURE}}]},
    {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [tool_call("a", "look", "{}")]},
    {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Figs"}]},
]
SOURCE = {"type": "base64", "media_type": "image/png", "data": PICTURE.partition(",")[2]}
MESSAGES = [
    {"role": "user", "content": [{"type": "image", "source": SOURCE}]},
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Figs"}]},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "Figs"},
]
BODIES = [
    ("/v1/completions", {"prompt": "Hi there"}),
    ("/v1/completions", {"prompt": [5, 6, 7]}),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
    ("/v1/chat/completions", {"messages": CHAT, "tools": [{"type": "function", "function": TOOL}]}),
    ("/v1/messages", {"messages": MESSAGES, "system": "Be brief.", "tools": [TOOL]}),
    ("/v1/responses", {"input": ITEMS, "tools": [{"type": "function", **TOOL}]}),
]


def places_in(node, path=()):
    if path:
        yield path
    if isinstance(node, (dict, list)):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from places_in(node[key], (*path, key))


def malformed_request(chance):
    route, valid = chance.choice(BODIES)
    body = copy.deepcopy(valid)
    if chance.random() < 0.4:
        body = replaced(body, chance.choice(list(places_in(body))), chance.choice(VALUES))
    body |= {"max_tokens": 3, "seed": 1, "stream": chance.random() < 0.3, **chance.choice(SAMPLERS)}
    for name in chance.sample(OPTIONS, chance.randint(0, 8)):
        body[name] = chance.choice(NUMBERS if chance.random() < 0.7 else VALUES)
    if body.get("n_probs") in (49152, 2**31 - 1):  # valid, and only slow
        del body["n_probs"]
    return route, body


@pytest.mark.parametrize("count", [100, pytest.param(1500, marks=pytest.mark.slow)])
def test_no_malformed_body_ends_a_process_or_fails_in_the_gateway(labs, count):
    chance = random.Random(count)
    with serve(labs("llama-server", "9222"), *TOOLS_FLAGS, *image_flags(), context=256) as server:
        for _ in range(count):
            route, body = malformed_request(chance)
            reply = server.post(route, body)
            failure = f"{route} {str(body)[:2000]}: {reply}"
            assert reply.broken is None, failure
            assert "gateway_failed" not in str(reply.events), failure
            assert "hook_failed" not in str(reply.events), failure
            assert restarts(server) == 0, failure


def test_what_would_overflow_the_servers_stack_is_refused(labs):
    name = "}" * 50_000
    cycle = {"parsers": [{"type": "sequence", "children": [0]}], "rules": {}, "root": 0}
    hello = [{"role": "user", "content": "Hi"}]
    function = {"name": name, "description": "", "parameters": {"type": "object"}}
    in_a_namespace = {"type": "namespace", "name": name, "tools": [{"type": "function", **TOOL}]}
    requests = [
        (
            "/v1/chat/completions",
            {"messages": hello, "tools": [{"type": "function", "function": function}]},
        ),
        ("/v1/messages", {"messages": hello, "tools": [{"name": name}]}),
        ("/v1/responses", {"input": hello, "tools": [{"type": "function", **function}]}),
        ("/v1/responses", {"input": hello, "tools": [in_a_namespace]}),
        ("/v1/completions", {"prompt": "Hi", "chat_parser": json.dumps(cycle)}),
    ]
    with serve(labs("llama-server", "9222"), *TOOLS_FLAGS) as server:
        for route, body in requests:
            reply = server.post(route, {"max_tokens": 1, **body})
            assert (reply.status, restarts(server)) == (400, 0), route
