"""llmprobe, an outside conformance suite, finds no fault but those that are known not to be one."""

import pytest
from llmprobe import compliant_model, report_on
from support import EVERY_SERVER

from fixserve_compat.agents.scripted import scripted_model

pytestmark = pytest.mark.slow
FLAGS = {"mlx-vlm": ("--top-logprobs-k", 20), "llama-cpp": ("--logits_all", "true")}
# In Anthropic's API, input_tokens leaves out the cached ones. llmprobe takes it for their sum.
ITS_ARITHMETIC = {"messages-usage-cached-bound"}
# Its schemas lack signature_delta and response.reasoning_text.*, which the official clients have.
ITS_SCHEMAS = {"messages-stream-chunk-schema", "responses-stream-chunk-schema"}
OF_THE_SCRIPT = {
    # The model closes a thought even when none is open, and mlx-vlm takes the text for one.
    "mlx-vlm": {"responses-effort-none-no-reasoning"},
    # The reply ends within 8 tokens. A stream has no event, and so no entry, for a tag or the end.
    "llama-server": {"chat-logprobs-stream-parity"},
}


def failures_in(report):
    results = report["conformance"]["results"]
    failures = (failure for result in results for failure in result["failures"])
    return {each["id"]: each["message"] for each in failures if each["severity"] == "MUST"}


@pytest.mark.parametrize("server", EVERY_SERVER)
def test_a_model_that_reasons_and_calls(running, folder, server):
    report = report_on(running(server, compliant_model(), *FLAGS.get(server, ())), folder)
    excused = ITS_ARITHMETIC | ITS_SCHEMAS | OF_THE_SCRIPT.get(server.partition("@")[0], set())
    assert {name: why for name, why in failures_in(report).items() if name not in excused} == {}
    assert report["conformance"]["passed"] > 170


@pytest.mark.parametrize("server", EVERY_SERVER)
def test_without_reasoning_each_stream_fits_its_schemas(running, folder, server):
    model = scripted_model({"": "Hello there."}, "Qwen-Qwen2.5-7B-Instruct")
    report = report_on(running(server, model, *FLAGS.get(server, ())), folder, "--quick")
    outcomes = {result["id"]: result["outcome"] for result in report["conformance"]["results"]}
    streams = [outcomes[f"{api}-streaming"] for api in ("chat", "messages", "responses")]
    assert streams == ["pass"] * 3, failures_in(report)
