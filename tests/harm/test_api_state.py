"""What a request or the API has set is never lost to a cache or a restart. All on real servers."""

import itertools
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fixserve_compat.llama_cpp.architectures import small_gguf
from fixserve_compat.llama_server.serving import (
    USUAL_FLAGS,
    computed_so_far,
    is_whole,
    route,
    said,
)
from fixserve_compat.storage.restarts import chat
from fixserve_compat.storage.serving import (
    disk_variables,
    files_in,
    folder_of,
    model_of,
    serve,
)
from fixserve_compat.workloads.killing import restarts, server_pid
from fixserve_compat.workloads.requests import require, words

NEWEST = "1!1.0.0"
BUILDS = ["9222", *(pytest.param(build, marks=pytest.mark.slow) for build in (NEWEST, "8646"))]
CHAT = "/v1/chat/completions"
pytestmark = pytest.mark.full


def scale(value):
    return [{"id": 0, "scale": value}]


def with_adapter(lab, *flags, adapter="adapter-0"):
    model = ("-m", small_gguf("dense"), "--lora", small_gguf(adapter), "-c", 4096, "-np", 1)
    return lab.serve(*model, "--metrics", *USUAL_FLAGS, *flags, variables=disk_variables(lab))


def ask(server, path=CHAT, on_event=None, **fields):
    text = words(40)
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 12}
    if path == "/v1/responses":
        body = {"input": text, "max_output_tokens": 12}
    return server.post(path, body | {"temperature": 0} | fields, on_event)


def cold(server, value, **fields):
    return said(require(ask(server, lora=scale(value), cache_prompt=False, **fields)))


def set_scale(server, value):
    assert server.post("/lora-adapters", json.dumps(scale(value)).encode()).status == 200


def kill(server):
    os.kill(server_pid(server), signal.SIGKILL)


def end(server):
    os.kill(server.process.pid, signal.SIGTERM)
    while server.process.poll() is None:
        time.sleep(0.01)


@pytest.mark.parametrize(
    "path", ["/v1/messages", pytest.param("/v1/responses", marks=pytest.mark.slow)]
)
def test_a_scale_under_extra_params_does_not_poison_the_disk(labs, path):
    lab = labs("llama-server", NEWEST)
    with with_adapter(lab) as server:
        assert is_whole(ask(server, path, extra_params={"lora": scale(0)}))
        end(server)
    with with_adapter(lab) as server:
        plain = said(require(ask(server)))
        assert plain == cold(server, 1) != cold(server, 0)


@pytest.mark.parametrize("version", BUILDS)
def test_each_default_scale_has_its_own_files(labs, version):
    lab = labs("llama-server", version)
    for value, is_on_disk in ((1, False), (0.3, False), (1, True), (0.3, True)):
        with with_adapter(lab) as server:
            set_scale(server, value)
            reply = require(ask(server, lora=scale(value)))
            assert (computed_so_far(server) < 20) == is_on_disk
            assert said(reply) == cold(server, value)
            assert is_whole(ask(server))
            end(server)


@pytest.mark.parametrize("version", BUILDS)
def test_a_restart_keeps_the_scale_and_a_stream_keeps_its_own(labs, version):
    with with_adapter(labs("llama-server", version)) as server:
        long = {"max_tokens": 1500, "stream": True, "logit_bias": [["a", 3]], "ignore_eos": True}
        off, on = cold(server, 0), cold(server, 1)
        long_off = cold(server, 0, **long)
        assert off != on
        set_scale(server, 0)
        kill(server)
        assert said(require(ask(server))) == off
        assert server.get("/lora-adapters").events[0][0]["scale"] == 0

        def stream_killed_early(new_default):
            count = itertools.count()

            def interrupt():
                if next(count) == 2:
                    if new_default is not None:
                        set_scale(server, new_default)
                    kill(server)

            return said(require(ask(server, on_event=interrupt, **long)))

        assert stream_killed_early(None) == long_off
        assert stream_killed_early(1) == long_off
        assert (said(require(ask(server))), restarts(server)) == (on, 3)


@pytest.mark.parametrize("version", BUILDS[:2])
def test_an_anthropic_stream_keeps_its_scale(labs, version):
    with with_adapter(labs("llama-server", version)) as server:
        long = {"max_tokens": 1500, "stream": True}
        right, count = said(ask(server, "/v1/messages", **long)), itertools.count()

        def interrupt():
            if next(count) == 4:
                set_scale(server, 0)
                kill(server)

        reply = ask(server, "/v1/messages", interrupt, **long)
        assert (said(reply), reply.error) == (right, None)


def test_a_request_during_a_restart_is_known_to_adapter_cache(labs):
    """The child is stopped first, so that the request is inside the gateway when it dies."""
    with with_adapter(labs("llama-server", "9222")) as server, ThreadPoolExecutor() as pool:
        off, on = cold(server, 0), cold(server, 1)
        pid = server_pid(server)
        os.kill(pid, signal.SIGSTOP)
        during = pool.submit(ask, server)
        time.sleep(0.5)
        os.kill(pid, signal.SIGKILL)
        assert said(require(during.result())) == on
        set_scale(server, 0)
        assert said(require(ask(server))) == off


@pytest.mark.parametrize("version", BUILDS)
def test_a_router_gets_back_the_models_that_clients_had_loaded(labs, version):
    lab = labs("llama-server", version)
    kinds = ("dense", "hybrid")
    with route(lab, "--no-models-autoload", kinds=kinds, images=False) as server:

        def wait_for(kind, wanted):
            deadline = time.monotonic() + 60
            while time.monotonic() < deadline:
                entries = server.get("/v1/models").events[0]["data"]
                if next(e for e in entries if e["id"] == kind)["status"]["value"] == wanted:
                    return
                time.sleep(0.02)
            pytest.fail(f"{kind} is not {wanted}")

        for kind in kinds:
            assert server.post("/models/load", {"model": kind}).status == 200
            wait_for(kind, "loaded")
        # No scale can be set through a router, so there is none to set again.
        for body in (scale(0), {"model": "dense"}):
            assert (
                server.post("/lora-adapters?model=dense", json.dumps(body).encode()).status >= 400
            )
        assert server.post("/models/unload", {"model": "hybrid"}).status == 200
        wait_for("hybrid", "unloaded")
        kill(server)
        assert [ask(server, model=kind).status for kind in kinds] == [200, 400]
        assert restarts(server) == 1


def test_an_activated_lora_has_no_disk_cache(labs):
    lab = labs("llama-server", NEWEST)
    with with_adapter(lab, adapter="activated-adapter") as server:
        assert server.get("/lora-adapters").events[0][0]["alora_invocation_tokens"]
        require(ask(server))
        end(server)
    assert not files_in(folder_of(lab))


@pytest.mark.parametrize("version", ["0.8.6", pytest.param("0.6.17", marks=pytest.mark.slow)])
def test_a_restart_keeps_the_settings_of_mlx_vlm(labs, version):
    lab = labs("mlx-vlm", version)
    with serve(lab, model_of(lab, "dense"), gateway=True) as served:
        server = served.server

        def patch(body):
            connection = server.connection()
            connection.request("PATCH", "/v1/settings", json.dumps(body), server.headers)
            with connection.getresponse() as response:
                assert response.status == 200
            connection.close()

        usual = server.get("/v1/settings").events[0]["current"]
        patch({"apc_block_size": 32})
        patch({"op": "replace", "values": {"max_kv_size": 100}})
        patch({"token_queue_timeout": 77, "no_such_setting": 1})
        wanted = server.get("/v1/settings").events[0]["current"]
        assert wanted == usual | {"max_kv_size": 100, "token_queue_timeout": 77}
        kill(server)
        assert served.ask(chat(1)).status == 400  # which is longer than that
        assert (server.get("/v1/settings").events[0]["current"], restarts(server)) == (wanted, 1)
