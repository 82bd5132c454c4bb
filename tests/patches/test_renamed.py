"""Each private name that is declared is renamed in a copy of the newest release."""

import re
from dataclasses import replace

import pytest
from host_probes import put_first
from support import link_with_bytecode, site_packages

from fixserve.host.registry import Registry
from fixserve.host.selection import covers
from fixserve.seam import Step
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.mlx_lm import serving as mlx_lm
from fixserve_compat.mlx_vlm import serving as mlx_vlm
from fixserve_compat.storage.serving import disk_variables

REGISTRY = Registry.installed()
SERVE = {"mlx-lm": mlx_lm.serve, "mlx-vlm": mlx_vlm.serve, "llama-cpp": llama_cpp.serve}


def private_names(fix, version):
    steps = [part for part in fix.wraps if isinstance(part, Step)]
    unused = [step for step in steps if not covers(step.versions, version)]
    seams = replace(fix, wraps=[part for part in fix.wraps if part not in unused]).all_seams
    targets = (seam.target for seam in seams if covers(seam.versions, version))
    return {name for target in targets for name in re.findall(r"\b_[a-z]\w*", target)}


def needs_of(server):
    """For each private name, the fixes that cannot do without it."""
    version, needs = REGISTRY.servers[server].newest_tested, {}
    fixes = [fix for fix in REGISTRY.fixes_of(server) if covers(fix.affects, version)]
    fixes = [fix for fix in fixes if not fix.layers]  # off here anyway, with no gateway
    for fix in fixes:
        for name in private_names(fix, version):
            needs.setdefault(name, set()).add(fix.id)
    for ids in needs.values():
        while more := {fix.id for fix in fixes if ids & set(fix.requires)} - ids:
            ids |= more
    return needs


def copy_with(source, target, name):
    """Files that do not change are linked."""
    word = re.compile(rb"\b%s\b" % name.encode())
    target.mkdir(parents=True)
    for path in source.iterdir():
        copy = target / word.sub(rb"\g<0>_renamed", path.name.encode()).decode()
        files = path.rglob("*.py") if path.is_dir() else [path] * (path.suffix == ".py")
        if not any(word.search(file.read_bytes()) for file in files):
            link_with_bytecode(copy, path)
        elif path.is_dir():
            copy_with(path, copy, name)
        else:
            copy.write_bytes(word.sub(rb"\g<0>_renamed", path.read_bytes()))


@pytest.mark.full
@pytest.mark.parametrize(
    ("server", "name", "needed_by"),
    [
        pytest.param(s, *need, id=f"{s}-{need[0]}")
        for s in SERVE
        for need in sorted(needs_of(s).items())
    ],
)
def test_the_server_serves_and_the_fixes_that_need_the_name_are_skipped(
    testbed, tmp_path, server, name, needed_by
):
    package = REGISTRY.servers[server].package
    with testbed(server=server).patched() as lab:
        source = site_packages(lab.environment.python) / package
        copy_with(source, tmp_path / package, name)
        prepare = (put_first, str(tmp_path))
        with SERVE[server](lab, prepare=prepare, variables=disk_variables(lab)) as live:
            body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
            body = mlx_vlm.question(lab, "Hi", max_tokens=3) if server == "mlx-vlm" else body
            for options in ({"stream": True}, {"seed": 1, "repetition_penalty": 1.1}):
                reply = live.post("/v1/chat/completions", body | options)
                assert reply.ok, f"{reply}\n{live.process.log()}"
            fixes = live.get("/fixserve/status").events[0]["servers"][-1]["fixes"]
    assert {fix["id"] for fix in fixes if fix["state"] == "skipped"} == needed_by
