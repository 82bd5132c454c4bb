"""A stored response belongs to the API key that made it."""

import json
import os
import signal

import pytest
from support import eventually, write

from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.helper import HEARD, RESPONSES, SECRET
from fixserve_compat.llama_server.serving import GREEDY_WORDS
from fixserve_compat.storage.serving import model_of, serve


def send_key(ask, header, value):
    ask.server.headers = {"Content-Type": "application/json", header: value}


def status_of(server, method, path):
    connection = server.connection()
    connection.request(method, path, headers=server.headers)
    status = connection.getresponse().status
    connection.close()
    return status


@pytest.mark.parametrize(
    ("name", "version", "flags"),
    [
        ("llama-server", "9222", ("--api-key", "key-of-anna,key-of-bert")),
        # These have one key at most. Without one they take any, as from a proxy in front.
        ("mlx-vlm", "0.8.6", ()),
        pytest.param("mlx-lm", "0.32.2", (), marks=pytest.mark.slow),
    ],
    ids=["llama-server@9222", "mlx-vlm", "mlx-lm"],
)
def test_a_stored_response_is_found_only_with_its_own_key(labs, name, version, flags):
    with asking(labs(name, version), *flags) as ask:
        for stream in (False, True):
            send_key(ask, "Authorization", "Bearer key-of-anna")
            made = ask(RESPONSES, SECRET, stream=stream).last
            item = {"type": "item_reference", "id": made["output"][-1]["id"]}
            referring = [{"role": "user", "content": "Hi"}, item, {"role": "user", "content": "So"}]

            for header in (("Authorization", "Bearer key-of-bert"), ("x-api-key", "key-of-bert")):
                send_key(ask, *header)
                foreign = ask(RESPONSES, "Go on", previous_response_id=made["id"]).reply
                unknown = ask(RESPONSES, "Go on", previous_response_id="resp_none").reply
                assert (foreign.status, unknown.status) == (404, 404)
                assert ask(RESPONSES, referring).reply.status == 404
            if name == "mlx-vlm":
                own_routes_hide(ask, made["id"])

            send_key(ask, "x-api-key", "key-of-anna")
            assert ask(RESPONSES, "Go on", previous_response_id=made["id"]).text == HEARD
            assert ask(RESPONSES, referring).reply.status == 200
            if name == "mlx-vlm":
                assert status_of(ask.server, "GET", f"{RESPONSES}/{made['id']}") == 200
                body = {"model": ask.model, "input": "Hi", "previous_response_id": made["id"]}
                assert ask.server.post(f"{RESPONSES}/input_tokens", body).events[0]["input_tokens"]
        shown = json.dumps(ask.server.get("/fixserve/status").events) + ask.server.process.log()
        assert "key-of-anna" not in shown


def own_routes_hide(ask, response_id):
    """mlx-vlm has more routes to its own store."""
    for path in (f"{RESPONSES}/{response_id}", f"/responses/{response_id}"):
        assert status_of(ask.server, "GET", path) == 404
        assert status_of(ask.server, "GET", f"{path}/input_items") == 404
        assert status_of(ask.server, "POST", f"{path}/cancel") == 404
        assert status_of(ask.server, "DELETE", path) == 404
    body = {"model": ask.model, "input": "Hi", "previous_response_id": response_id}
    for route in ("input_tokens", "compact"):
        assert ask.server.post(f"{RESPONSES}/{route}", body).status == 404


# On SIGUSR1, the gateway copies each file that it has open and has deleted to `unnamed`.
_SHOW_UNNAMED_FILES = """
import contextlib, os, pathlib, signal, stat

def copy_unnamed_files(*_):
    contents = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            facts = os.fstat(descriptor)
            if stat.S_ISREG(facts.st_mode) and not facts.st_nlink:
                contents.append(os.pread(descriptor, facts.st_size, 0))
    pathlib.Path("copying").write_bytes(b"".join(contents))
    os.rename("copying", "unnamed")

signal.signal(signal.SIGUSR1, copy_unnamed_files)
"""


def test_a_private_response_is_stored_in_memory_alone(labs):
    lab = labs("llama-server", "9222")
    site = write(lab.directory / "site/sitecustomize.py", _SHOW_UNNAMED_FILES).parent
    with serve(lab, model_of(lab, "dense"), variables={"PYTHONPATH": str(site)}) as served:
        for word, fields in (("private", {"prompt_cache_retention": "in_memory"}), ("public", {})):
            message = {"role": "user", "content": "Hi", "padding": word * 10**6}
            body = {"input": [message], "max_output_tokens": 1, **GREEDY_WORDS}
            made = served.server.post(RESPONSES, body | fields).events[0]
            body |= {"input": "Go on", "previous_response_id": made["id"]}
            assert served.server.post(RESPONSES, body | fields).status == 200
        os.kill(served.server.process.pid, signal.SIGUSR1)
        eventually((lab.directory / "unnamed").exists)
        on_disk = (lab.directory / "unnamed").read_bytes()
        assert b"public" * 10 in on_disk
        assert b"private" * 10 not in on_disk
