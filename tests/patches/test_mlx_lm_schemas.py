"""response_format on mlx-lm. The server's environment has no llguidance of its own."""

import datetime
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from random_schemas import random_schema
from support import FIXSERVE, MLX_LM_RELEASES, run

from fixserve_compat.installs.sdists import Sdist
from fixserve_compat.mlx_lm.cases.recovery import CULPRIT, arm
from fixserve_compat.mlx_lm.inside import faults
from fixserve_compat.mlx_lm.models import smollm, tiny_model
from fixserve_compat.mlx_lm.serving import serve
from fixserve_compat.workloads.requests import ONLY_WORDS

pytestmark = pytest.mark.full
HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"type": "array", "items": {"enum": ["fig", "plum", 7]}, "minItems": 12, "maxItems": 12}


def bound_by(schema, **more):
    wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return {"messages": HELLO, "max_tokens": 120, "response_format": wanted, **more}


def test_every_finished_reply_fits_its_schema(testbed):
    """With no more clients than the bare server's socket lets wait."""
    schemas = [random_schema(random.Random(seed)) for seed in range(200)]
    with testbed().patched() as lab, serve(lab) as server, ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(lambda s: server.chat(**bound_by(s, temperature=0)), schemas))
    assert [str(reply) for reply in replies if not reply.ok] == []
    finished = [
        p for p in zip(replies, schemas, strict=True) if p[0].choices[0]["finish_reason"] == "stop"
    ]
    for reply, schema in finished:
        jsonschema.validate(json.loads(reply.text), schema)
    print(f"{len(finished)} of 200 finished")
    assert len(finished) > 180


@pytest.mark.parametrize("version", MLX_LM_RELEASES)
def test_the_paths_agree_and_a_plain_neighbour_is_left_alone(testbed, version):
    with testbed(version).patched() as lab, ThreadPoolExecutor() as pool:
        plain = {"messages": HELLO, "max_tokens": 40, **ONLY_WORDS}
        with serve(lab) as server:
            alone = server.chat(**plain)
            bodies = [plain, bound_by(LONG, top_logprobs=10, logprobs=True), bound_by(LONG, seed=1)]
            beside, batch, single = pool.map(lambda body: server.chat(**body), bodies)
        with serve(lab, "--draft-model", tiny_model(lab, "draft")) as server:
            drafted = server.chat(**bound_by(LONG, num_draft_tokens=3))
    jsonschema.validate(json.loads(batch.text), LONG)
    json.dumps(batch.events, allow_nan=False)
    assert (beside.text, single.text, drafted.text) == (alone.text, batch.text, batch.text)


def test_it_holds_through_a_recovery_from_an_injected_fault(testbed):
    body, begun = bound_by(LONG, stream=True), threading.Event()
    with (
        testbed().patched() as lab,
        serve(lab, prepare=(faults.inject, "exception")) as server,
        ThreadPoolExecutor() as pool,
    ):
        calm = server.chat(**body)
        arm(lab)
        shaken = pool.submit(server.post, "/v1/chat/completions", body, begun.set)
        begun.wait(server.timeout)
        assert not server.post("/v1/completions", CULPRIT).ok
        assert (shaken.result().text, f"{faults.FIRED} in a batch of 2" in lab.log()) == (
            calm.text,
            True,
        )


def test_a_schema_is_relaxed_and_checked_or_else_refused(testbed):
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    with testbed().patched() as lab, serve(lab, gateway=True) as server:
        kept, broken, *refused = (
            server.chat(**bound_by(schema))
            for schema in (
                twins | {"contains": {"const": 1}},
                twins | {"uniqueItems": True},
                *({"$ref": "#/nowhere"}, {"type": "string", "minLength": 3, "maxLength": 1}, 5),
            )
        )
    assert (json.loads(kept.text), broken.status, broken.error["code"]) == (
        [1, 1],
        422,
        "schema_violation",
    )
    assert {(reply.status, reply.error["param"]) for reply in refused} == {(400, "response_format")}


def test_upstreams_own_tests_of_its_parsers_give_the_same(testbed, tmp_path):
    environment = testbed().environment
    tests = Sdist.find([f"mlx-lm=={environment.version}"]).unpack(tmp_path) / "tests"
    command = (environment.python, "-m", "unittest", "-v", "test_tool_parsing")
    bare, patched = (
        run(*launcher, *command, cwd=tests) for launcher in ((), (FIXSERVE, "run", "--"))
    )
    results = [
        [line for line in done.stderr.splitlines() if " ... " in line] for done in (bare, patched)
    ]
    assert "fixes on" in patched.stderr
    assert "skipped" not in patched.stderr.partition(" ... ")[0]
    assert results[0] == results[1] != []


Name = Annotated[str, pydantic.Field(max_length=24)]
Small = Annotated[int, pydantic.Field(ge=0, le=120)]
Place = pydantic.create_model("Place", city=Name, capital=bool)
FIELDS = [
    *({"name": str, "age": int}, {"answer": bool}, {"city": str, "country": str}, {"year": int}),
    *({"mood": Literal["happy", "sad"]}, {"price": float}, {"place": Place}, {"age": Small}),
    *({"nickname": Name | None}, {"first": str, "last": str}, {"id": Small | Name}),
    {"colours": Annotated[list[Name], pydantic.Field(max_length=3)]},
    {"scores": Annotated[list[Small], pydantic.Field(min_length=2, max_length=3)]},
    {"places": Annotated[list[Place], pydantic.Field(max_length=2)]},
    {"code": Annotated[str, pydantic.Field(pattern=r"^[A-Z]{2}\d{3}$")]},
    {"born": datetime.date},
    {"stars": Literal[1, 2, 3, 4, 5], "again": bool},
    {"x": Small, "y": Small},
    {"home": Place | None, "owner": Name},
    {"even": Annotated[int, pydantic.Field(multiple_of=2, gt=0, lt=100)]},
]


@pytest.mark.slow
@pytest.mark.parametrize("patched", [False, True])
def test_the_official_client_parses_what_a_trained_model_writes(testbed, patched):
    def parses(fields):
        kind, asked = pydantic.create_model("Reply", **fields), ", ".join(fields)
        chat = [
            {"role": "user", "content": f"Ada is 36 and lives in Paris. Give JSON with {asked}."}
        ]
        with suppress(pydantic.ValidationError, openai.LengthFinishReasonError):
            settings = {"model": "default_model", "temperature": 0, "max_tokens": 64}
            reply = client.chat.completions.parse(messages=chat, response_format=kind, **settings)
            return isinstance(reply.choices[0].message.parsed, kind)
        return False

    lab = testbed().patched() if patched else testbed().unpatched()
    with lab, lab.serve("--model", smollm(lab)) as server, ThreadPoolExecutor(20) as pool:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=3000)
        assert all(pool.map(parses, FIELDS)) == patched
