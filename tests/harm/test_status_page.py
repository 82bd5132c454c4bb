"""The status page in a real browser."""

import os
import shutil
import signal
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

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
        for key, health in (("wrong", "wrong key"), ("secret", "ready")):
            expect(page.locator("main")).to_be_hidden()
            page.fill("#key", key)
            page.keyboard.press("Enter")
            expect(page.locator("#health")).to_have_text(health)
        latest = page.locator("#recent > li").first
        expect(latest).to_contain_text(MARKUP)
        expect(latest).to_contain_text("the user's message in turn 5 changed at character 1")
        expect(page.locator("#fixes")).to_contain_text("checkpoint-rescue1 repaired")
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
        expect(latest).to_contain_text("turn 5")
        served.server.process.kill()
        expect(page.locator("#health")).to_have_text("no answer")
        assert not errors
        assert all(url.startswith(f"{served.server.url}/fixserve/") for url in asked)
