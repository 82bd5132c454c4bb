from hypothesis import given
from hypothesis import strategies as st

from fixserve_patches.shared.checkpoints.tokens import common_length, has_negative, pack, unpack

TOKENS = st.lists(st.sampled_from([0, 1, 128, 255, 2**31, 2**63 - 1, -1, -(2**63)]), max_size=6)


@given(TOKENS, TOKENS, TOKENS)
def test_packed_tokens_compare_as_their_lists_do(start, first, second):
    one, other = start + first, start + second
    shared = max(n for n in range(min(len(one), len(other)) + 1) if one[:n] == other[:n])
    assert common_length(pack(one), pack(other)) == shared
    assert has_negative(pack(start)) == any(token < 0 for token in start)


@given(TOKENS)
def test_a_list_that_has_changed_is_packed_anew(tokens):
    assert unpack(pack(tokens)) == tokens
    tokens.append(7)
    assert unpack(pack(tokens)) == tokens
    tokens[0] = 9
    assert unpack(pack(iter(tokens))) == tokens
