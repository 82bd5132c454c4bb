import json

import pytest

from fixserve import ApiError
from fixserve.protocol.anthropic.request import as_chat
from fixserve.protocol.responses.request import PlainRequest
from fixserve_patches.gateway.response_store import ResponseStore
from fixserve_patches.mlx.context_size import context_size


@pytest.mark.parametrize("may_use_disk", [False, True])
def test_the_store_forgets_the_least_used_and_says_what_to_do(may_use_disk):
    store = ResponseStore(max_bytes=4200)

    def keep(request, response):
        return store.keep(request, request, response, may_use_disk=may_use_disk)

    for name in "abc":
        assert keep({"input": name * 1000}, {"id": name})
    assert store.expanded({"previous_response_id": "a"})["input"][0]["content"] == "a" * 1000
    assert keep({"input": "d" * 1000}, {"id": "d"})
    assert not keep({"input": "e" * 4200}, {"id": "e"})
    assert [len(store.expanded({"previous_response_id": n})["input"]) for n in "acd"] == [1, 1, 1]
    with pytest.raises(ApiError, match="Send the whole history") as refusal:
        store.expanded({"previous_response_id": "b"})
    assert (refusal.value.status, refusal.value.code) == (404, "previous_response_not_found")


def test_a_reference_to_a_stored_item_becomes_that_item():
    store, item = ResponseStore(), {"type": "message", "id": "msg", "role": "assistant"}
    store.keep({"input": "Hi"}, {"input": "Hi"}, {"id": "resp", "output": [item]})
    assert store.expanded({"input": [{"type": "item_reference", "id": "msg"}]})["input"] == [item]


def test_tools_of_a_cloud_are_left_out_with_an_event():
    events, own = [], {"name": "look", "input_schema": {}}
    body = {"messages": [], "tools": [{"type": "web_search_20250305", "name": "search"}, own]}
    assert [tool["function"]["name"] for tool in as_chat(body, events.append)["tools"]] == ["look"]
    assert (
        PlainRequest({"input": "", "tools": [{"type": "mcp"}]}, events.append).body["tools"] == []
    )
    assert len(events) == 2


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": 5}, "input"),
        ({"input": ["Hi"]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{}]}]}, "input[0].content[0].type"),
        ({"input": [{"role": "user", "content": ["Hi"]}]}, "input[0].content[0]"),
        ({"input": "", "tools": [{"type": "function"}]}, "tools[0].name"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": [], "system": [{"type": "text"}]}, "system[0].text"),
    ],
)
def test_a_refusal_names_the_place(body, param):
    read = PlainRequest if "input" in body else as_chat
    with pytest.raises(ApiError) as refusal:
        read(body, print)
    assert (refusal.value.status, refusal.value.param) == (400, param)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"max_position_embeddings": 1000}, 1000),
        ({"max_position_embeddings": 77, "text_config": {"max_position_embeddings": 1000}}, 1000),
        ({"max_position_embeddings": 1000, "rope_scaling": YARN}, 4000),
        ({"max_position_embeddings": 4000, "rope_scaling": YARN}, 4000),
        ({"model_type": "mamba"}, None),
        ([], None),
    ],
)
def test_the_context_size_is_what_the_config_says(tmp_path, config, size):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert context_size(str(tmp_path)) == size
