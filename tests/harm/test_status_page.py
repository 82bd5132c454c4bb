"""The status page in a real browser."""

import os
import re
import shutil
import signal
import subprocess
import time

import pytest
from playwright.sync_api import expect, sync_playwright
from support import eventually

from fixserve_compat.storage.restarts import chat
from fixserve_compat.storage.serving import model_of, serve
from fixserve_compat.workloads.killing import server_pid
from fixserve_compat.workloads.requests import require

pytestmark = pytest.mark.full
NAMES = ("chromium", "chromium-browser", "google-chrome")
ON_A_MAC = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
MARKUP = "<img src=x onerror=document.title=1><b>" + "x" * 150


def chromium():
    def find():
        return next(filter(None, map(shutil.which, (*NAMES, ON_A_MAC))), None)

    if not find() and os.geteuid() == 0 and shutil.which("apt-get"):  # as in a fresh container
        for command in ("update", "install --yes --no-install-recommends chromium"):
            subprocess.run(["apt-get", *command.split()], check=True, capture_output=True)
    assert find(), "Install Chromium or Chrome, and put it on PATH."
    return find()


def test_the_page_asks_for_the_key_shows_text_as_text_and_outlives_a_restart(labs):
    lab = labs("llama-server", "9222")
    flags = ("--api-key", "secret")
    with serve(lab, model_of(lab, "hybrid"), *flags) as served, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium())
        page, asked, errors = browser.new_page(viewport={"width": 340, "height": 700}), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        served.server.headers["Authorization"] = "Bearer secret"
        require(served.ask(chat(6)))
        messages = chat(6)
        messages[9]["content"] = "Never mind."
        require(served.ask(messages, model=MARKUP))

        assert page.goto(f"{served.server.url}/fixserve/").status == 401
        for key, health in (
            ("wrong", "wrong key"),
            ("secret\u2019", "wrong key"),
            ("secret", "ready"),
        ):
            expect(page.locator("main")).to_be_hidden()
            page.fill("#key", key)
            page.keyboard.press("Enter")
            expect(page.locator("#health")).to_have_text(health)
        latest = page.locator("#recent > li").first
        expect(latest).to_contain_text(MARKUP)
        expect(latest).to_contain_text("the user's message in turn 5 changed at character 1")
        expect(latest).to_contain_text("have the client send messages unchanged")
        expect(page.locator("#model")).to_contain_text("context of 4,096 tokens")
        rescue = page.locator("#active > li", has_text="checkpoint-rescue1 repaired")
        expect(rescue).to_contain_text("read the whole prompt again after an edit")
        expect(rescue).to_contain_text("Last repaired: ")
        expect(page.locator("#totals")).to_contain_text(
            re.compile(r"Saved by fixserve[0-9,]+ tokens")
        )
        new_chat = page.locator("#recent > li", has_text="new\u00a0conversation")
        expect(new_chat).not_to_contain_text("Cache miss")
        expect(page.locator("#chart > div")).to_have_count(2)
        expect(page.locator("#chart > .warn")).to_have_count(1)
        # The page replaces its list on each poll, so the parts are found and measured in one step.
        widths = page.evaluate(
            "[...document.querySelectorAll('#recent > li:first-child .bar *')]"
            ".map(part => part.offsetWidth)"
        )
        assert widths[0] > widths[1] > 0
        assert (page.title(), page.locator("img").count()) == ("fixserve", 0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340

        colour = "getComputedStyle(document.body).backgroundColor"
        light = page.evaluate(colour)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(colour) != light

        os.kill(server_pid(served.server), signal.SIGKILL)
        assert page.reload().status in (200, 401)
        expect(page.locator("#totals")).to_contain_text("Restarts1")
        expect(page.locator("#restarts")).to_contain_text("signal 9")
        expect(latest).to_contain_text("turn 5")
        served.server.process.kill()
        expect(page.locator("#health")).to_have_text("no answer")
        assert not errors
        assert all(url.startswith(f"{served.server.url}/fixserve/") for url in asked)


def test_a_reader_keeps_selection_and_place_and_can_read_on_once_the_server_has_gone(labs):
    lab = labs("llama-server", "9222")
    with serve(lab, model_of(lab, "dense")) as served, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium()).new_page()
        for number in range(20):
            require(served.ask(chat(1), model=f"model-{number}", max_tokens=1))
        page.goto(f"{served.server.url}/fixserve/")
        rows = page.locator("#recent > li")
        expect(rows).to_have_count(12)

        page.click("#more")
        read = page.locator("#recent > li", has_text="model-10")
        read.locator("b").select_text()
        place = read.bounding_box()["y"]
        assert served.server.post("/v1/v1/chat/completions", {}).status == 404
        expect(rows.first).to_contain_text("not_found: The server has no such route")
        assert page.evaluate("getSelection().toString()") == "/v1/chat/completions"
        assert read.bounding_box()["y"] == pytest.approx(place, abs=1)

        served.server.process.kill()
        expect(page.locator("#notice")).to_contain_text("No answer since")
        assert page.evaluate("getComputedStyle(document.querySelector('main')).opacity") == "1"
        for button, count in (("#fewer", 12), ("#more", 21), ("#more", 12)):
            page.click(button)
            expect(rows).to_have_count(count)


def test_a_tab_without_the_key_fills_no_log(labs):
    lab = labs("llama-server", "9222")
    with serve(lab, model_of(lab, "dense"), "--api-key", "secret") as served:
        eventually(lambda: "fixserve is ready" in lab.log())
        for key in ("wrong", "secret"):
            served.server.headers["Authorization"] = f"Bearer {key}"
            served.server.get("/fixserve/status")
            time.sleep(0.2)  # the server logs on a thread of its own
            before = lab.log()
            for _ in range(10):
                served.server.get("/fixserve/status")
            time.sleep(0.2)
            assert lab.log() == before
