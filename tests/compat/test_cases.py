"""The matrix itself, on the releases that every test run covers."""

import pytest
from support import LLAMA_CPP_RELEASES, LLAMA_SERVER_RELEASES, MLX_LM_RELEASES, MLX_VLM_RELEASES
from tiers import QUICK_RELEASES

from fixserve.host.registry import Registry
from fixserve_compat.matrix.plan import make_plan
from fixserve_compat.matrix.run import make_cell, run_case

RELEASES = [*LLAMA_SERVER_RELEASES, *MLX_LM_RELEASES, *MLX_VLM_RELEASES, *LLAMA_CPP_RELEASES]
PLAN = make_plan(Registry.installed(), versions=RELEASES)
# Some reported faults show only on releases in between.
BETWEEN = make_plan(
    Registry.installed(),
    versions=["0.31.3"],
    fixes=["sequence-settings", "gemma3n-batches", "untrusted-code"],
)
COLUMNS = [*PLAN.columns, *BETWEEN.columns]
NEWEST = ("0.32.2", "0.8.6", "0.3.38", "1!1.0.0")

# The fixes for agents are alike on all releases, and tests/agents covers them too.
FOR_AGENTS = [
    "billing-line",
    "messages-api",
    "responses-api",
    "chat-history",
    "context-limit",
    "model-list",
    "model-names",
    "joinable-streams",
    "failed-start",
    "prefix-cache",
    "tool-calls",
    "constraints",
    "schema-check",
    "keep-alive",
]
# These are alike on all releases too. A loop takes the servers in Python a minute.
OF_REQUESTS = [
    "thinking-controls",
    "loop-guard",
    "sampling-defaults",
    "control-tokens",
    "request-fields",
    "reply-shape",
    "image-formats",
    "agent-notices",
    "deferred-tools",
    "cached-compaction",
    "read-ahead",
    "ram-cache",
    "prompt-drafts",
    "fair-prefill",
    "shared-prefix",
]
# Each case of these starts several servers.
OF_STORAGE = ["disk-cache", "memory-budget", "abandoned-requests"]

# The cells of the quick tier's releases that take too long for it.
FULL = {
    "0.32.2": [
        "settle-caches",
        "graceful-decode",
        "token-int32",
        "draft-cache-split",
        "batch-probe",
        "kv-bits-layers",
        "checkpoint-rescue",
        "supervision",
        "default-adapter",
        "adapter-cache",
    ],
    "0.8.6": [
        "shared-batch",
        "batch-probe",
        "own-prefill",
        "draft-settings",
        "gemma3n-positions",
        "image-guard",
        "settle-caches",
        "batch-padding",
        "graceful-decode",
        "request-checks",
        "untrusted-code",
        "model-swap",
        "default-adapter",
        "private-requests",
        "media-cache",
        "supervision",
        "choices",
    ],
    "0.3.16": ["graceful-decode", "checkpoint-rescue", "grammar-guard", "supervision"],
    "9222": [
        "graceful-decode",
        "supervision",
        "request-checks",
        "checkpoint-rescue",
        "grammar-guard",
    ],
}
# CI has each of these on another release or server. It has a case of disk-cache on each server
# in tests/harm.
SLOW = {
    "0.30.7": [
        "checkpoint-rescue",
        "request-checks",
        "settle-caches",
        "graceful-decode",
        "batch-probe",
    ],
    "0.32.2": [
        "disk-cache",
        "own-top-logprobs",
        "nul-characters",
        "agent-notices",
        "cached-compaction",
    ],
    "0.4.3": [
        "settle-caches",
        "request-checks",
        "choices",
        "token-int32",
        "supervision",
        "gemma3n-positions",
    ],
    "0.8.6": [
        "disk-cache",
        "keep-alive",
        "responses-api",
        "billing-line",
        "schema-check",
        "abandoned-requests",
        "agent-notices",
    ],
    "0.3.16": ["long-embeddings"],
    "0.3.38": ["disk-cache", "keep-alive", "agent-notices", "cached-compaction"],
    "1!1.0.0": [
        "disk-cache",
        "keep-alive",
        "graceful-decode",
        "supervision",
        "request-checks",
        "long-embeddings",
        "checkpoint-rescue",
        "grammar-guard",
    ],
}


def marks_of(fix, version):
    if fix.name in SLOW.get(version, ()):
        return [pytest.mark.slow]
    if fix.name in OF_REQUESTS:
        is_in_ci = version in NEWEST and (fix.name != "loop-guard" or version == "1!1.0.0")
        return [pytest.mark.full if is_in_ci else pytest.mark.slow]
    if fix.name in FOR_AGENTS or fix.name in OF_STORAGE:
        return [pytest.mark.full if version in NEWEST else pytest.mark.slow]
    if version not in QUICK_RELEASES or fix.name in FULL[version]:
        return [pytest.mark.full]
    return []


# The faults that were measured or reported upstream, with a release on which each must show.
MUST_SHOW = {
    "0.4.3": ["mixed-batches", "padded-prompts", "query-positions", "cache-sizes", "bad-images"],
    "0.8.6": ["deepstack-in-a-batch", "replies-without-a-seed", "adapter-under-every-name"],
    "9222": [
        *("full-cache", "full-cache-with-a-draft", "lone-byte", "hybrid-chat", "large-bound"),
        *("large-bounds-in-a-schema", "grammar-that-does-not-parse"),
        *("stored-prompt-of-another-adapter", "slot-of-another-adapter"),
        *("tools-that-do-not-compile", "what-models-write", "disobedient-model"),
        *("images-in-a-full-cache", "hybrid-chat-with-images", "mtp-in-a-shallow-clone"),
        *("full-caches-of-two-models", "hybrid-chat-behind-a-router", "death-of-a-routed-model"),
    ],
    "0.3.16": ["hybrid-chat", "grammar-that-does-not-parse", "json-schema-format", "second-stream"],
    "0.3.38": [
        *("hybrid-chat", "grammar-that-does-not-parse", "long-string-in-a-schema"),
        *("json-schema-format", "bad-input", "second-stream", "large-bound"),
        "tools-that-do-not-compile",
    ],
    "0.32.2": [
        *("exact-hit", "empty-prompt", "top-k-above-the-vocabulary", "stop-list-of-numbers"),
        *("stop-number", "xtc-threshold-out-of-range", "logit-bias-outside-the-vocabulary"),
        *("ordinary-spellings", "bad-input", "unknown-model", "repeat-penalty"),
        *("penalties-on-the-single-path", "penalties-with-a-draft-model", "window-of-the-server"),
        *("host-without-all-tokens", "huge-id", "id-past-the-vocabulary", "nan-logits"),
        *("row-shorter-than-its-offset", "one-request-raises"),
        *("hybrid-chat-on-the-batch-path", "hybrid-chat-on-the-single-path"),
        *("gemma4-with-a-draft", "gemma4-with-kv-bits", "long-reply", "row-of-a-finished-batch"),
    ],
    "0.31.3": ["processor-joins-a-prefill", "processor-joins-after-a-finish", "gemma3n-in-a-batch"],
    "0.30.7": [
        *("penalties-on-the-batch-path", "numpy-integers", "chat-past-the-window"),
        *("wrapped-over-long-and-empty-rows", "row-shorter-than-its-offset"),
    ],
}


def evidence_of(result):
    """Return what went wrong under fixserve. pytest would cut it out of the result's own text."""
    patched = result.runs["patched"]
    failed = [check for check in patched.checks if not check.holds]
    return f"{result.name}: {result.reason} {failed} {patched.log[-2000:] if failed else ''}"


@pytest.mark.parametrize(
    ("column", "fix"),
    [
        pytest.param(
            column,
            fix,
            id=f"{fix.id}-{column.version}",
            marks=marks_of(fix, column.version),
        )
        for column in COLUMNS
        for fix in column.fixes
    ],
)
def test_the_cell_agrees_with_what_the_fix_declares(testbed, column, fix):
    bed = testbed(column.version, column.server.name)
    results = [run_case(case, bed) for case in column.cases if case.fix == fix.id]
    problem = make_cell(fix, column.version, results).problem
    assert problem is None, "\n".join(map(evidence_of, results))
    must_show = MUST_SHOW.get(column.version, ())
    assert [r.name for r in results if r.name in must_show and r.verdict != "fixed"] == []


def test_every_fault_that_must_show_has_a_case():
    for column in PLAN.columns:
        assert set(MUST_SHOW.get(column.version, ())) <= {case.name for case in column.cases}


def test_every_name_that_has_a_tier_matches_a_cell():
    versions = sorted({*FULL, *SLOW})
    columns = make_plan(PLAN.registry, versions=versions).columns
    names = {column.version: {fix.name for fix in column.fixes} for column in columns}
    for table in (FULL, SLOW):
        for version, listed in table.items():
            assert set(listed) <= names[version], version
    assert {*FOR_AGENTS, *OF_REQUESTS, *OF_STORAGE} <= set().union(*names.values())
