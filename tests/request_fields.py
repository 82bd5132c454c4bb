"""Every request parameter that mlx-lm or the checks read, and awkward values for them."""

import math

from hypothesis import strategies as st

FIELDS = [
    "prompt",
    "messages",
    "tools",
    "role_mapping",
    "chat_template_kwargs",
    "stop",
    "stream",
    "stream_options",
    "max_tokens",
    "max_completion_tokens",
    "n",
    "best_of",
    "echo",
    "suffix",
    "logprobs",
    "top_logprobs",
    "response_format",
    "tool_choice",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "xtc_probability",
    "xtc_threshold",
    "seed",
    "logit_bias",
    "repeat_penalty",
    "repeat_last_n",
    "num_draft_tokens",
    "model",
    "draft_model",
    "adapters",
    *(
        f"{kind}_{suffix}"
        for kind in ("repetition", "presence", "frequency")
        for suffix in ("penalty", "context_size")
    ),
]
AWKWARD = [
    None,
    True,
    -2,
    -1,
    0,
    1,
    0.5,
    1e-40,
    2**31,
    10**400,
    math.inf,
    math.nan,
    "",
    "x",
    "\ud800",
    [],
    [1],
    ["x"],
    [{}],
    {},
    {"5": 1},
    {"x": [None]},
]
VALUES = st.recursive(
    st.sampled_from(AWKWARD) | st.integers() | st.floats(),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "tool_calls", "3"]), inner)
    ),
    max_leaves=6,
)
