import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fixserve import ApiError, Request, RequestError, ServerFacts, records
from fixserve.journal import metrics
from fixserve.serving.pipeline import run_hooks

REQUEST = Request("/v1/completions", {"prompt": "a secret", "n": 1})


def test_hooks_chain_and_only_changes_are_events(caplog):
    caplog.set_level(logging.INFO)
    hooks = [
        ("t.idle", lambda request, facts: dict(request.body)),
        ("t.edit", lambda request, facts: {**request.body, "prompt": "another secret"}),
        ("t.none", lambda request, facts: None),
    ]
    assert run_hooks(hooks, REQUEST, ServerFacts()).body == {"prompt": "another secret", "n": 1}
    assert [records.actions_of(name) for name, _ in hooks] == [{}, {"repaired": 1}, {}]
    assert "prompt" in caplog.text
    assert "secret" not in caplog.text


def test_a_refusal_passes_and_a_crash_fails_one_request():
    def refuse(request, facts):
        raise RequestError("n", "n must be 2.")

    with pytest.raises(ApiError) as refused:
        run_hooks([("t.refuse", refuse)], REQUEST, ServerFacts())
    assert (refused.value.status, refused.value.param) == (400, "n")
    with pytest.raises(ApiError, match=r"--disable t\.crash") as crashed:
        run_hooks([("t.crash", lambda *_: 1 / 0)], REQUEST, ServerFacts())
    assert crashed.value.body()["error"]["type"] == "server_error"


def test_labels_stay_text_in_metrics():
    odd = 'a"}\\ 1\nb'
    fix = {"id": "t.x", "state": "untested", "events": {odd: 3}}
    sizes = {"checkpoint_bytes": {}, "disk_bytes": {}, "memory_bytes": {}}
    text = metrics.render(
        {
            "servers": [{"fixes": [fix]}],
            "prompt_tokens": {"reused": 5},
            "saved": {"by_source": {}},
            **sizes,
        }
    )
    samples = [(s.labels, s.value) for f in text_string_to_metric_families(text) for s in f.samples]
    assert samples == [
        ({"fix": "t.x"}, 1),
        ({"fix": "t.x", "action": odd}, 3),
        ({"source": "reused"}, 5),
    ]
