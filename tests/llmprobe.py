"""Runs npm's llmprobe, a conformance suite for the three APIs, with no network but its server."""

import json
import os

from fixserve_compat.agents.programs import npm_folders_with
from fixserve_compat.agents.recorder import recording
from fixserve_compat.agents.running import run_shut_off

PACKAGE = "llmprobe@0.6.12"


def report_on(server, folder, *flags):
    """Return llmprobe's report on a server."""
    home, work = folder / "home", folder / "work"
    for each in (home, work):
        each.mkdir()
    path = os.pathsep.join([*map(str, npm_folders_with(PACKAGE)), "/usr/bin", "/bin"])
    report = work / "report.json"
    with recording(server, folder) as proxy:
        command = ["llmprobe", f"http://127.0.0.1:{proxy.port}", "--api-key", "dummy", *flags]
        command += ["--no-bench", "--no-save", "--save", str(report)]
        run = run_shut_off(command, proxy, work, {"HOME": str(home), "PATH": path}, seconds=1800)
    assert report.exists(), run.output[-2000:]
    return json.loads(report.read_text())
