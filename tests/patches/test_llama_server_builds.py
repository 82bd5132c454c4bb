"""A binary is judged by what it can do."""

import os
import signal

import pytest
from support import FIXSERVE, eventually, started, write

from fixserve_compat.installs.environments import install
from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.llama_server.serving import GREEDY_WORDS, USUAL_FLAGS
from fixserve_compat.workloads.killing import restarts, server_pid


def states_of(server):
    (fixes,) = [each["fixes"] for each in server.get("/fixserve/status").events[0]["servers"]]
    return {fix["id"].partition(".")[2]: fix["state"] for fix in fixes}


def launched(folder, binary):
    flags = ("-m", tiny_gguf("dense"), "-c", 512, *USUAL_FLAGS)
    with_disk = {"FIXSERVE_DISK_CACHE_BYTES": "1GB"}
    return started(folder, FIXSERVE, "--binary", binary, "llama-server", *flags, env=with_disk)


@pytest.mark.parametrize("told", ["version: 2696 (0000000)", "no version"])
def test_a_recent_binary_gets_every_fix_whatever_it_calls_itself(testbed, tmp_path, told):
    real = testbed("9222", "llama-server").environment.binary
    script = f'#!/bin/sh\n[ "$1" = --version ] && {{ echo "{told}"; exit; }}\nexec {real} "$@"\n'
    (binary := write(tmp_path / "llama-server", script)).chmod(0o700)
    with launched(tmp_path, binary) as server:
        assert set(states_of(server).values()) <= {"on", "untested"}


@pytest.mark.full
def test_an_old_binary_still_gets_supervision(tmp_path):
    python = install("llama-server-7880", conda=["llama.cpp ==7880 cpu*"])
    with launched(tmp_path, os.path.dirname(python)) as server:
        assert [name for name, state in states_of(server).items() if state != "skipped"] == [
            "supervision"
        ]
        right = server.complete("Hi", max_tokens=5, **GREEDY_WORDS)
        os.kill(server_pid(server), signal.SIGKILL)
        eventually(lambda: restarts(server))
        assert right.ok
        assert server.complete("Hi", max_tokens=5, **GREEDY_WORDS).text == right.text
