import copy
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from request_fields import FIELDS, VALUES

from fixserve import Request, RequestError, ServerFacts
from fixserve.serving.pipeline import run_hooks
from fixserve_patches.mlx_lm.fixes.request_checks import FIX

FACTS = ServerFacts(vocabulary_size=1000, context_size=4096)
USER = {"role": "user", "content": "Hi"}
WHOLE = 2**31 - 1


def check(body, path="/v1/chat/completions"):
    request = Request(path, {"messages": [USER]} | body)
    checked = run_hooks([(FIX.id, hook) for hook in FIX.request_hooks], request, FACTS).body
    return {key: value for key, value in checked.items() if value != [USER]}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"temperature": None, "max_tokens": None, "stop": None, "model": ""}, {}),
        ({"draft_model": None, "user": None}, {"draft_model": None, "user": None}),
        ({"top_k": -1, "seed": -1}, {"top_k": 0}),
        ({"top_k": 1000}, {"top_k": 0}),
        ({"top_k": 999.0}, {"top_k": 999}),
        ({"max_completion_tokens": -1}, {"max_completion_tokens": 4096}),
        ({"temperature": 1e-30}, {"temperature": 0}),
        ({"top_p": 1e-9}, {"top_p": 1, "top_k": 1}),
        ({"xtc_probability": 0, "xtc_threshold": 1}, {}),
        ({"repeat_penalty": 1.2, "repetition_penalty": 1}, {"repetition_penalty": 1.2}),
        ({"repeat_penalty": 1, "repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"presence_context_size": -1}, {"presence_context_size": WHOLE}),
        (
            {"repeat_last_n": 64, "frequency_context_size": 5},
            {
                "repetition_context_size": 64,
                "presence_context_size": 64,
                "frequency_context_size": 5,
            },
        ),
        ({"repeat_last_n": 0, "repeat_penalty": 2, "presence_penalty": 1}, {}),
        ({"logit_bias": {"7": False, "8": 1e39}}, {"logit_bias": {"7": -math.inf, "8": 3e4}}),
        ({"stop": ["", "x"]}, {"stop": ["x"]}),
        ({"logprobs": 3}, {"logprobs": True, "top_logprobs": 3}),
        ({"n": 1, "echo": False}, {"n": 1, "echo": False}),
        # The bare server does not read these, so a bad one is no reason to refuse.
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"repeat_penalty": 1e-40, "repeat_last_n": "all", "stream_options": 1}, {}),
    ],
)
def test_ordinary_spellings(body, expected):
    assert check(body) == expected


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"temperature": math.nan}, "temperature", "from 0 to"),
        ({"top_k": -2}, "top_k", "or -1 for no limit"),
        ({"top_k": 1.5}, "top_k", "an integer"),
        ({"min_p": 2}, "min_p", "from 0 to 1"),
        ({"seed": 2**64}, "seed", "18446744073709551615"),
        ({"max_tokens": 0}, "max_tokens", "from 1"),
        ({"top_logprobs": 21}, "top_logprobs", "0 to 20"),
        ({"logit_bias": {"1000": 1}}, "logit_bias", "0 to 999"),
        ({"logit_bias": {"-1": 1}}, "logit_bias", "0 to 999"),
        ({"logit_bias": {"1": None}}, "logit_bias", "numbers"),
        ({"repetition_penalty": 1e-40}, "repetition_penalty", "from 0.01"),
        ({"stream": "yes"}, "stream", "true or false"),
        ({"stop": ["\ud83d"]}, "stop", "surrogate"),
        ({"messages": []}, "messages", "at least one"),
        ({"messages": [USER, {"content": "x"}]}, "messages[1].role", "a string"),
        ({"messages": [USER | {"content": 5}]}, "messages[0].content", "list of parts"),
        (
            {"messages": [USER | {"tool_calls": [{"function": "run"}]}]},
            "messages[0].tool_calls[0]",
            "an object",
        ),
    ],
)
def test_refusals_name_the_parameter_and_its_range(body, param, words):
    with pytest.raises(RequestError, match=words) as refusal:
        check(body)
    assert refusal.value.param == param


def test_a_suffix_is_refused_only_where_it_means_something():
    assert check({"suffix": "x"}) == {"suffix": "x"}
    with pytest.raises(RequestError, match="left out"):
        check({"prompt": "a", "suffix": "x"}, "/v1/completions")


@settings(max_examples=600)
@given(
    st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3),
    st.sampled_from(["/v1/completions", "/v1/chat/completions"]),
)
def test_any_body_is_refused_or_settles_and_is_never_changed_in_place(body, path):
    body = {"prompt": "Hi"} | body
    before = copy.deepcopy(body)
    try:
        checked = check(body, path)
    except RequestError:
        pass
    else:
        assert repr(sorted(check(checked, path).items())) == repr(sorted(checked.items()))
    assert repr(body) == repr(before)
