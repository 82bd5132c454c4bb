import random

import grammar_probes
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LLAMA_CPP_RELEASES
from tiers import releases

from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_patches.shared.grammar.bounds import GrammarError, expand_large_bounds
from fixserve_patches.shared.grammar.syntax import check_grammar


@pytest.mark.parametrize(
    "grammar",
    ['root ::= "a"{0,1999}', 'root ::= "x{5000}" [{5000}] # y{5000}', r'root ::= "\"{5000}"', "(("],
)
def test_a_grammar_without_a_large_bound_is_untouched(grammar):
    assert expand_large_bounds(grammar) is grammar


@pytest.mark.parametrize(
    ("grammar", "why"),
    [
        ('root ::= "a"{0,100001}', "over 100000"),
        ('root ::= "a"{' + "9" * 5000 + "}", "over 100000"),
        ('root ::= "a"{5,2}', "smaller number first"),
        ("root ::= " + "(" * 1001, "nests over"),
        ('root ::= "a"\0 "b"', "NUL"),
    ],
)
def test_what_cannot_be_honoured_is_refused(grammar, why):
    with pytest.raises(GrammarError, match=why):
        expand_large_bounds(grammar)


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*'()[]{}"\\#\n,|a<> ', "{2000}", "{1,3000}"])).map("".join))
def test_any_text_is_rewritten_for_good_or_refused(text):
    try:
        rewritten = expand_large_bounds(text)
    except GrammarError:
        return
    assert rewritten == text or "-block ::=" in rewritten


@pytest.mark.parametrize("version", releases(LLAMA_CPP_RELEASES))
@pytest.mark.parametrize(
    ("repeated", "low", "high"),
    [
        ('"a"{0,2000}', 0, 2000),
        ("[a]{ 3 , 2403 }", 3, 2403),
        ('("a" | "b"){2001}', 2001, 2001),
        ('"a"{2400,}', 2400, None),
        ('("a"{2000}){2}', 4000, 4000),
        ('"a"{50}{50}', 2500, 2500),
        ('("a"{0,1500} "b"{0,1500})?', 0, 1500),
        ('"a"{0,100000}', 0, 100000),
    ],
)
def test_the_real_parser_accepts_exactly_the_bound(testbed, version, repeated, low, high):
    with testbed(version, "llama-cpp").patched() as lab:
        grammar = f'root ::= "<" {repeated} ">"'
        lengths = lab.call(grammar_probes.accepted, tiny_gguf("dense"), grammar, (high or 3000) + 2)
    assert lengths == list(range(low, (high or 3001) + 1))


PIECES = [
    *(
        '"a"',
        '""',
        r'"\n"',
        r'"\q"',
        r'"\x4"',
        '"',
        "[a-z]",
        "[^a]",
        "[",
        "]",
        ".",
        "<[5]>",
        "<[x]>",
    ),
    *("root", "x", "x", "y", "_", "(", "(", ")", ")", "|", "|", "*", "+", "?", " ", "\n", "\r\n"),
    *(
        "{2}",
        "{0}",
        "{0,3}",
        "{1,}",
        "{,3}",
        "{ 1 , 2 }",
        "{",
        "# c",
        "::=",
        "\nx ::= ",
        "\ny ::= ",
    ),
]


@pytest.mark.full
def test_the_syntax_check_agrees_with_the_real_parser(testbed):
    chance = random.Random(0)
    bodies = (chance.choices(PIECES, k=chance.randint(0, 7)) for _ in range(20_000))
    grammars = ['x ::= "b" |\n"c"\ny ::= "d" | ""\nroot ::= ' + " ".join(body) for body in bodies]
    with testbed(LLAMA_CPP_RELEASES[-1], "llama-cpp").unpatched() as lab:
        verdicts = lab.call(grammar_probes.parses, tiny_gguf("dense"), grammars)

    def passes(grammar):
        try:
            check_grammar(grammar)
        except GrammarError:
            return False
        return True

    assert 1000 < sum(verdicts) < 19_000
    assert [(g, v) for g, v in zip(grammars, verdicts, strict=True) if passes(g) != v][:9] == []
