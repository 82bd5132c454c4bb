"""The differences that fixes are meant to make. Any other is a harm.

A claim is declared here, for a kind of request, with a rule that checks the result. That a fix has
acted on a request excuses nothing.
"""

import re
from dataclasses import dataclass

from fixserve_compat.differential import rules
from fixserve_compat.differential.answers import UNFINISHED
from fixserve_compat.differential.difference import Difference
from fixserve_compat.differential.routes import is_translated
from fixserve_compat.differential.rules import Rule, all_of, served_after_error


@dataclass(frozen=True)
class Claim:
    """Says that `fix` may change the answer to some requests, if `rule` finds the result right.

    It counts where a server has the fix, and the server's name and version match `releases`. If
    `traits` are given, the request must have one of them.
    """

    fix: str
    traits: tuple[str, ...]
    rule: Rule
    releases: str = ""

    def covers(self, difference: Difference) -> bool:
        if self.traits and difference.question.trait not in self.traits:
            return False
        return bool(re.match(self.releases, difference.servers.release)) and self.rule(difference)


_ANY = ()
_OLDER_BUILD = r"llama-server \d+$"
_SPELLINGS = ("either penalty", "newer limit", "nulls", "text in parts", "no type", "as curl -d")
_HARMLESS_VALUES = ("loose value", "logprobs", "neutral")
_MAY_FAIL = (
    *_HARMLESS_VALUES,
    "several prompts",
    "null content",
    "wrong value",
    "ids",
    "image",
    "cut call",
    "text from a page",
    "no type",
    "as curl -d",
)
_HISTORIES = ("earlier call", "cut call", "null content")
_LOSING_TOOL = "tool that loses its grammar"
_HARD_TOOLS = ("awkward tool", _LOSING_TOOL)
_TOOLS = (*_HARD_TOOLS, "tool")
_ODD_HTTP = ("absolute target", "gzipped", "in chunks", "offers HTTP/2")

_obeys = rules.obeys_its_constraints
_newly_served = rules.only_patched_served

_TRANSLATIONS = (
    Claim("messages-api", _ANY, rules.answers_as_a_chat("anthropic")),
    Claim("responses-api", _ANY, rules.answers_as_a_chat("responses")),
)
# The cheap rules come first, because a cold run takes a new server.
_OTHER_CLAIMS = (
    Claim("choices", ("n",), rules.each_choice_equals_a_single_one),
    Claim("request-checks", _MAY_FAIL, rules.fails_clearly),
    Claim("request-checks", ("wrong value",), rules.refuses_the_changed_field),
    Claim("request-checks", ("loose value",), rules.refuses_best_of, "mlx|llama-cpp"),
    Claim("request-checks", ("loose value",), rules.only_adds(r"^\.end$"), "mlx-lm"),
    Claim(
        "request-checks", ("several prompts",), all_of(_newly_served, rules.each_prompt_as_alone)
    ),
    Claim(
        "request-checks",
        _HARMLESS_VALUES,
        all_of(_newly_served, rules.says_the_same_as_without_the_trait),
    ),
    Claim("request-checks", _SPELLINGS, rules.equals_an_equivalent),
    Claim("request-checks", ("logprobs",), rules.equals_an_equivalent, "llama-cpp"),
    Claim("request-checks", ("logprobs",), rules.refuses_missing_top_logprobs, "mlx-vlm"),
    Claim("request-checks", ("stop",), rules.equals_an_equivalent, "llama-server"),
    Claim(
        "cached-tokens",
        ("usage",),
        all_of(rules.only_adds(r"^\.usage\."), rules.counts_as_a_whole_reply),
        "llama-cpp",
    ),
    Claim("stop-strings", ("stop",), rules.is_cut_at_a_stop_string),
    Claim(
        "grammar-guard",
        _HARD_TOOLS,
        all_of(served_after_error("schema|grammar|generate parser"), _obeys),
    ),
    Claim(
        "grammar-guard",
        ("schema",),
        all_of(served_after_error("response_format"), _obeys),
        "llama-cpp",
    ),
    Claim("grammar-guard", _TOOLS, all_of(_newly_served, _obeys), "llama-cpp"),
    Claim("grammar-guard", (_LOSING_TOOL,), _obeys, _OLDER_BUILD),
    Claim("grammar-guard", ("JSON",), rules.equals_a_reply_under_any_object, _OLDER_BUILD),
    Claim(
        "graceful-decode",
        _ANY,
        all_of(
            served_after_error(f"parse input|{UNFINISHED}"), rules.keeps_what_bare_wrote, _obeys
        ),
        _OLDER_BUILD,
    ),
    Claim("billing-line", ("billing line",), rules.equals_an_equivalent),
    Claim("chat-history", ("image",), rules.refuses_an_unseen_image, "llama|mlx-lm"),
    Claim("image-guard", ("image",), rules.refuses_an_unseen_image),
    Claim("chat-history", _HISTORIES, rules.equals_an_equivalent),
    Claim("long-embeddings", _ANY, rules.each_embedding_as_alone, "llama-cpp"),
    Claim("responses-api", _ANY, rules.finds_no_stored_response),
    Claim("model-list", _ANY, rules.finds_no_such_model, "mlx-lm"),
    Claim("prefix-cache", _ANY, rules.reports_its_own_cache),
    Claim("tool-calls", _TOOLS, rules.gives_a_cut_call_as_text),
    Claim("tool-calls", _TOOLS, rules.only_trims, "mlx-vlm"),
    # llama-server keeps its own grammar. The Python servers get another, with other whitespace.
    Claim(
        "constraints",
        _TOOLS,
        all_of(rules.forces_a_call, _obeys, rules.keeps_a_right_call),
        "llama-server",
    ),
    Claim("constraints", _TOOLS, all_of(rules.forces_a_call, _obeys), "mlx|llama-cpp"),
    Claim("constraints", ("schema", "JSON"), all_of(rules.both_served, _obeys), "mlx-lm"),
    Claim(
        "constraints",
        ("schema",),
        all_of(served_after_error("Unimplemented keys|regex for"), _obeys),
        "mlx-vlm",
    ),
    Claim("schema-check", ("schema",), rules.refuses_a_reply_that_breaks_its_schema),
    # The gateway, which this fix brings, reads these forms of HTTP and passes on the usual one.
    Claim("supervision", _ODD_HTTP, rules.equals_an_equivalent),
    Claim("exact-cache-hit", _ANY, all_of(_newly_served, rules.equals_a_cold_run)),
    Claim("checkpoint-rescue", _ANY, all_of(_newly_served, rules.equals_a_cold_run), _OLDER_BUILD),
    Claim("token-buffer-seed", ("penalty",), rules.equals_a_cold_run),
)


def claims_for(difference: Difference) -> tuple[Claim, ...]:
    """Return the claims that may cover a difference, in the order to try them."""
    if not is_translated(difference.question.path):
        return _OTHER_CLAIMS
    # On a route that the bare server lacks, any answer would be better than its 404.
    if difference.bare.status == 404:
        return _TRANSLATIONS
    return (*_TRANSLATIONS, *_OTHER_CLAIMS)
