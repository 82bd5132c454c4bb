"""Cases with the flags of two reported aborts under `--spec-type draft-mtp`, scaled down."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.llama_server.cases.images import ask_about_a_picture, with_pictures
from fixserve_compat.llama_server.serving import GREEDY_WORDS, image_flags, serve
from fixserve_compat.workloads.chats import history
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import words

FIX = "llama-server.graceful-decode"
_MTP = ("--spec-type", "draft-mtp", "--spec-draft-n-max", 3)
_QUANTISED = ("-ctk", "q8_0", "-ctv", "q8_0", "-fa", "on")
_CONTEXT = 512


def _finish(server: LiveServer, replies: list[Reply], restarted: int = 0) -> Evidence:
    failed = [str(reply) for reply in replies if not reply.ok]
    yield Check(f"all {len(replies)} requests finish", not failed, "; ".join(failed))
    yield Check.equal("restarts", restarts(server), restarted)


def mtp_in_a_shallow_clone(lab: Lab) -> Evidence:
    """Four slots share a quantised cache, in a binary that calls itself build 2696."""
    real = shlex.quote(str(lab.environment.binary))
    wrapper = lab.directory / "llama-server"
    lie = '[ "$1" = --version ] && { echo "version: 2696 (0000000)" >&2; exit; }'
    wrapper.write_text(f'#!/bin/sh\n{lie}\nexec {real} "$@"\n')
    wrapper.chmod(0o700)
    lab.environment = replace(lab.environment, binary=str(wrapper))
    flags = ("-np", 4, "-kvu", *_MTP, *_QUANTISED)
    with serve(lab, *flags, kind="mtp", context=_CONTEXT) as server, ThreadPoolExecutor(4) as pool:
        ask = partial(server.complete, max_tokens=100, ignore_eos=True, **GREEDY_WORDS)
        yield from _finish(server, list(pool.map(ask, (words(61, n) for n in range(4)))))


def _one_slot(lab: Lab, *, images: bool) -> Evidence:
    flags = ("--parallel", 1, *image_flags(), "--image-min-tokens", 64, "--ctx-checkpoints", 4)
    with serve(lab, *flags, *_MTP, *_QUANTISED, kind="mtp", context=_CONTEXT) as server:
        chats = [history(turns, system=70, size=12) for turns in (5, 4)]
        replies = [
            server.chat(with_pictures(chat) if images else chat, ignore_eos=True, **GREEDY_WORDS)
            for chat in chats
        ]
        yield from _finish(server, replies)
        longest = max(reply.usage.get("total_tokens", 0) for reply in replies)
        yield Check("the draft has room at the end", longest + 3 <= _CONTEXT, f"{longest} tokens")


def mtp_up_to_the_end_of_the_context(lab: Lab) -> Evidence:
    """One slot has a projector, four checkpoints and a quantised cache. No reply has a limit."""
    return _one_slot(lab, images=False)


def mtp_and_images_up_to_the_end_of_the_context(lab: Lab) -> Evidence:
    """One slot with a quantised cache runs to the end of its context, in chats with images."""
    return _one_slot(lab, images=True)


def mtp_that_cannot_read_an_image(lab: Lab) -> Evidence:
    """This build aborts over any image. It is started once more, without the draft."""
    with serve(lab, "--parallel", 1, *image_flags(), *_MTP, kind="mtp") as server:
        replies = [ask_about_a_picture(server, shade, max_tokens=8) for shade in range(3)]
        yield from _finish(server, replies, restarted=1)


CASES = [
    Case(FIX, mtp_in_a_shallow_clone, versions=">=9222"),
    Case(FIX, mtp_up_to_the_end_of_the_context, versions=">=9222"),
    Case(FIX, mtp_and_images_up_to_the_end_of_the_context, versions=">=1!0"),
    Case(FIX, mtp_that_cannot_read_an_image, versions="==9222"),
]
