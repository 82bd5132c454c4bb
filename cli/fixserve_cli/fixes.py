"""`fixserve list` and `fixserve explain`."""

import textwrap
from dataclasses import asdict
from typing import Any

import click

from fixserve import Server
from fixserve.host import apps
from fixserve.host.discovery import find_servers
from fixserve.host.launch import for_a_launch
from fixserve.host.native import binary_version, find_binary
from fixserve.host.selection import check_patterns, decide, matches
from fixserve_cli.context import Invocation, json_option, pass_invocation, python_option
from fixserve_cli.tables import print_json, print_table, printable

_APP_STATES = {
    "enabled": "enabled.",
    "not enabled": "not enabled. {} does that.",
    "undone": "an update has undone `enable`. Run {} again.",
}


@click.command("list")
@python_option
@json_option
@pass_invocation
def list_fixes(invocation: Invocation, python: str | None, as_json: bool) -> None:
    """List the fixes, and which of them apply to the installed versions."""
    invocation.warn_of_plugins()
    servers = invocation.registry.servers
    found = find_servers(servers.values(), invocation.chosen_python(python))
    versions = {name: found[name].version if name in found else None for name in servers}
    for native in (server for server in servers.values() if server.program):
        binary = find_binary(native, invocation.binary)
        versions[native.name] = binary and binary_version(native, binary)
    installs = [i for server in servers.values() for i in apps.installs_of(server)]
    for install in installs:
        versions[install.app] = versions[install.app] or install.version
    listing = [_describe(invocation, server, versions[name]) for name, server in servers.items()]
    for server in listing:
        server["python"] = found[server["name"]].python if server["name"] in found else None
    if as_json:
        of_apps = [asdict(install) for install in installs]
        print_json({"servers": listing, "apps": of_apps, "problems": invocation.registry.problems})
        return
    for server in listing:
        rows = [(fix["id"], fix["state"], fix["symptom"]) for fix in server["fixes"]]
        title = f"{server['name']} {server['version'] or '(not installed)'}"
        print_table(title, ("fix", "state", "symptom"), rows)
    for name, each in found.items():
        if each.command:
            click.echo(printable(f"{name}, at {each.python}: found through {each.command}."))
    for install in installs:
        said = _APP_STATES[install.state].format(f"`fixserve enable --app {install.app}`")
        click.echo(printable(f"{install.app}, at {install.python}: {said}"))


def _describe(invocation: Invocation, server: Server, version: str | None) -> dict[str, Any]:
    settings, fixes = for_a_launch(invocation.settings), invocation.registry.fixes_of(server.name)
    described = []
    for fix in fixes:
        decision = decide(fix, server, version, settings, fixes) if version else None
        described.append(
            {
                "id": fix.id,
                "state": decision.state if decision else "not installed",
                "reason": decision.reason if decision else "",
                "symptom": fix.symptom,
                "affects": fix.affects,
                "links": list(fix.links),
            }
        )
    return {"name": server.name, "version": version, "fixes": described}


@click.command()
@click.argument("fix_id", metavar="ID")
@pass_invocation
def explain(invocation: Invocation, fix_id: str) -> None:
    """Show what a fix cures, how, and where it hooks in."""
    invocation.warn_of_plugins()
    fixes = invocation.registry.fixes.values()
    check_patterns([fix_id], fixes)
    for fix in (fix for fix in fixes if matches(fix, [fix_id])):
        server = invocation.registry.servers[fix.server]
        seams = (f"{seam.target} {seam.versions}" for seam in fix.all_seams)
        hooks = (*fix.request_hooks, *fix.reply_hooks)
        sections = {
            "symptom": textwrap.wrap(fix.symptom, 68),
            "remedy": textwrap.wrap(fix.remedy, 68),
            "affects": [f"{server.name} {fix.affects or f'>={server.oldest}'}"],
            "tested": [f"up to {server.newest_tested}"] if server.newest_tested else [],
            "requires": list(fix.requires),
            "reports": list(fix.links),
            "hooks": [getattr(hook, "__name__", repr(hook)) for hook in hooks],
            "layers": list(fix.layers),
            "seams": sorted(set(seams)),
        }
        click.echo(fix.id)
        for label, lines in sections.items():
            for index, line in enumerate(lines):
                click.echo(f"  {'' if index else label:<9} {line}".rstrip())
