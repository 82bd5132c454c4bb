"""The rules of the folders, checked on the source."""

import ast
import graphlib
import inspect
import re
import sys
from collections import Counter
from importlib import import_module, metadata
from types import FunctionType, MethodType, ModuleType

import pytest
import tomli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT, run

from fixserve import Wrap
from fixserve.host.registry import Registry
from fixserve.host.selection import covers
from fixserve.seam import Step, WrapStage
from fixserve.upstream import Attribute

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts[1:]).removesuffix(".__init__"): path
    for folder in ("plugins", "patches", "compat", "cli")
    for path in (ROOT / folder).rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in SOURCES.items()}
REGISTRY = Registry.installed()
# Cases import these inside an upstream's environment, which `upstreams.py` pins.
OF_UPSTREAMS = {"PIL", "gguf", "llama_cpp", "mlx", "numpy", "safetensors"}
OF_UPSTREAMS.add("rattler")  # in an environment of its own
FOR_MLX_SERVERS = ("shared", "gateway", "mlx")


def imports_of(module):
    """Those inside functions and for type checking too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


def modules_in(*packages):
    return [name for name in SOURCES if f"{name}.".startswith(tuple(f"{p}." for p in packages))]


def in_patches(*names):
    return [f"fixserve_patches.{name}" for name in names]


def test_the_host_and_the_fixes_have_no_import_circle():
    graph = {name: set(imports_of(name)) for name in modules_in("fixserve", "fixserve_patches")}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("fixserve", ["fixserve"]),
        ("fixserve.protocol", ["fixserve.protocol", "fixserve.errors"]),
        ("fixserve_compat", ["fixserve", "fixserve_compat"]),
        ("fixserve_patches.shared", ["fixserve", *in_patches("shared")]),
        ("fixserve_patches.gateway", ["fixserve", *in_patches("shared", "gateway")]),
        ("fixserve_patches.mlx", ["fixserve", *in_patches("shared", "mlx")]),
        *(
            (f"fixserve_patches.{name}", ["fixserve", *in_patches("shared", "gateway", name)])
            for name in ("llama_cpp", "llama_server")
        ),
        *(
            (f"fixserve_patches.{name}", ["fixserve", *in_patches(*FOR_MLX_SERVERS, name)])
            for name in ("mlx_lm", "mlx_vlm", "omlx")
        ),
        (
            "fixserve_patches.lm_studio",
            ["fixserve", *in_patches(*FOR_MLX_SERVERS, "lm_studio", "mlx_lm.adapter")],
        ),
    ],
)
def test_a_package_imports_only_what_it_may(package, allowed):
    imported = {name for module in modules_in(package) for name in imports_of(module)}
    assert imported & SOURCES.keys() <= set(modules_in(*allowed))


def others_imported_by(*packages):
    tops = {
        name.partition(".")[0] for module in modules_in(*packages) for name in imports_of(module)
    }
    return tops - sys.stdlib_module_names - SOURCES.keys() - {"tomllib"}


def test_every_imported_package_is_declared():
    listed = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {canonicalize_name(Requirement(line).name) for line in listed}
    homes = metadata.packages_distributions()
    needed = others_imported_by("fixserve", "fixserve_patches", "fixserve_compat", "fixserve_cli")
    assert {canonicalize_name(homes[name][0]) for name in needed - OF_UPSTREAMS} <= declared
    assert others_imported_by("fixserve.protocol") == set()


def test_the_plugin_loads_with_only_what_a_server_is_lent():
    program = "import sys, fixserve_patches.plugin as p; p.fixserve_fixes(); print(*sys.modules)"
    loaded = run(sys.executable, "-c", program).stdout.split()
    assert "fixserve_patches.mlx_lm.catalog" in loaded
    assert {"aiohttp", "psutil", "jsonschema", "llguidance"}.isdisjoint(loaded)


def test_the_host_names_no_server_and_no_fix():
    names = {*REGISTRY.servers, *(fix.name for fix in REGISTRY.fixes.values()), "/extras/"}
    # A word of the APIs, one of HTTP, and the key of the supervising layer's own notes.
    pattern = re.compile("|".join(map(re.escape, names - {"choices", "keep-alive", "supervision"})))
    for module in modules_in("fixserve"):
        strings = (n.value for n in ast.walk(TREES[module]) if isinstance(n, ast.Constant))
        assert not [s for s in strings if isinstance(s, str) and pattern.fullmatch(s)], module


@pytest.mark.parametrize("server", REGISTRY.servers)
def test_each_module_among_the_fixes_is_named_as_one(server):
    folder = SOURCES[f"fixserve_patches.{server.replace('-', '_')}.fixes"].parent
    modules = {path.stem.replace("_", "-") for path in folder.glob("[a-z]*")}
    fixes = REGISTRY.fixes_of(server)
    shared = {
        f.name for f in fixes if f.layers and f"{folder.parent.name}.fixes" not in f.layers[0]
    }
    assert modules - shared == {fix.name for fix in fixes} - shared


def parts_of(server):
    own = REGISTRY.servers[server]
    wraps = (part for fix in REGISTRY.fixes_of(server) for part in fix.wraps)
    return [*wraps, *own.wraps, *own.optional_wraps, *own.gateway_wraps]


def seams_in(parts):
    groups = (part.stage.seams if isinstance(part, Step) else [part] for part in parts)
    return list({id(seam): seam for group in groups for seam in group}.values())


@pytest.mark.parametrize("server", ["mlx-lm", "mlx-vlm", "llama-cpp"])
def test_no_seam_is_wrapped_twice(server):
    wraps = [seam for seam in seams_in(parts_of(server)) if isinstance(seam, Wrap)]
    for version in (REGISTRY.servers[server].oldest, REGISTRY.servers[server].newest_tested):
        counts = Counter(wrap.target for wrap in wraps if covers(wrap.versions, version))
        assert [target for target, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("server", ["mlx-lm", "mlx-vlm", "llama-cpp"])
def test_a_servers_order_of_steps_names_each_fix_that_has_a_step(server):
    fixes = REGISTRY.fixes_of(server)
    order = REGISTRY.servers[server].step_order
    with_steps = {fix.name for fix in fixes if any(isinstance(part, Step) for part in fix.wraps)}
    assert with_steps <= set(order) <= {fix.name for fix in fixes}
    assert len(order) == len(set(order))


@pytest.mark.parametrize("server", ["mlx-lm", "mlx-vlm", "llama-cpp"])
def test_a_stage_checks_each_parameter_that_a_step_cannot_do_without(server):
    steps = [part for part in parts_of(server) if isinstance(part, Step)]
    for step in (step for step in steps if isinstance(step.stage, WrapStage)):
        taken = inspect.signature(step.function).parameters.values()
        needed = {
            p.name for p in taken if (p.kind, p.default) == (p.POSITIONAL_OR_KEYWORD, p.empty)
        }
        versions = (REGISTRY.servers[server].oldest, REGISTRY.servers[server].newest_tested)
        for seam in (seam for seam in step.stage.seams if isinstance(seam, Wrap)):
            if any(covers(seam.versions, v) and covers(step.versions, v) for v in versions):
                assert needed <= set(seam.parameters), step.function


def tree_of(function):
    code = function.__code__
    nodes = ast.walk(TREES[function.__globals__["__name__"]])
    kinds = ast.Lambda if code.co_name == "<lambda>" else (ast.FunctionDef, ast.AsyncFunctionDef)
    starts = ((n, [*getattr(n, "decorator_list", ()), n][0]) for n in nodes if isinstance(n, kinds))
    return next(node for node, first in starts if first.lineno == code.co_firstlineno)


def private_names_reached(functions):
    """The attributes of other objects that these functions, or any that they name, touch."""
    todo, seen, found = list(functions), set(), set()
    while todo:
        item = todo.pop()
        if isinstance(item, Attribute):
            found.add(item.target.rpartition(".")[2])
        todo += (
            [item.__wrapped__]
            if isinstance(item, FunctionType) and "__wrapped__" in vars(item)
            else []
        )
        if isinstance(item, (property, MethodType, staticmethod)):
            todo.append(item.fget if isinstance(item, property) else item.__func__)
        if not isinstance(item, (type, FunctionType)) or item in seen:
            continue
        seen.add(item)
        if isinstance(item, type) and item.__module__.startswith("fixserve_patches"):
            todo += [*item.__bases__, *vars(item).values()]
        elif isinstance(item, FunctionType) and "patches" in item.__code__.co_filename:
            for node in ast.walk(tree_of(item)):
                if isinstance(node, ast.Name):
                    todo.append(item.__globals__.get(node.id))
                elif isinstance(node, ast.Attribute):
                    name = getattr(node.value, "id", None)
                    if isinstance(owner := item.__globals__.get(name), ModuleType):
                        todo.append(vars(owner).get(node.attr))
                    if name != "self" and re.match("_(?!exit)[a-z]", node.attr):
                        found.add(node.attr)
    return found


@pytest.mark.parametrize("fix", [f for f in REGISTRY.fixes.values() if f.wraps], ids=lambda f: f.id)
def test_a_fix_declares_each_private_name_that_its_code_can_reach(fix):
    functions = [part.function for part in fix.wraps if isinstance(part, Step)]
    functions += (seam.wrapper for seam in fix.all_seams if isinstance(seam, Wrap))
    declared = {name for seam in fix.all_seams for name in re.split("[.:]", seam.target)}
    assert private_names_reached(functions) <= declared
    source = inspect.getsource(
        import_module(f"fixserve_patches.{fix.id.replace('.', '.fixes.')}".replace("-", "_"))
    )
    assert not re.findall(
        r"""["'.:](_(?!_|fixserve)[a-z]\w*)["' ]""", re.sub(r"self\.\w+", "", source)
    )


def test_that_check_sees_an_undeclared_name():
    fix = REGISTRY.fixes["mlx-lm.graceful-decode"]
    steps = [part.function for part in fix.wraps if isinstance(part, Step)]
    assert {"_is_distributed", "_should_stop", "_share_object"} <= private_names_reached(steps)
