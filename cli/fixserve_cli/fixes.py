"""`fixserve list` and `fixserve explain`."""

import textwrap
from dataclasses import asdict
from typing import Any

import click

from fixserve import Fix, Server
from fixserve.errors import printable
from fixserve.host import apps
from fixserve.host.discovery import find_servers
from fixserve.host.launch import for_a_launch
from fixserve.host.native import binary_version, find_binary
from fixserve.host.selection import check_patterns, decide, matches
from fixserve_cli.context import Invocation, json_option, pass_invocation, python_option
from fixserve_cli.tables import print_json, print_table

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
    for server in servers.values():
        if server.program:
            binary = find_binary(server, invocation.binary)
            versions[server.name] = binary_version(server, binary) if binary else None
    installs = [install for server in servers.values() for install in apps.installs_of(server)]
    for install in installs:
        versions[install.app] = versions[install.app] or install.version
    listing = [_describe(invocation, server, versions[name]) for name, server in servers.items()]
    for entry in listing:
        installation = found.get(entry["name"])
        entry["python"] = installation.python if installation else None
    if as_json:
        of_apps = [asdict(install) for install in installs]
        print_json({"servers": listing, "apps": of_apps, "problems": invocation.registry.problems})
        return
    for entry in listing:
        rows = [(fix["id"], fix["state"], fix["symptom"]) for fix in entry["fixes"]]
        title = f"{entry['name']} {entry['version'] or '(not installed)'}"
        print_table(title, ("fix", "state", "symptom"), rows)
    for name, each in found.items():
        if each.command:
            click.echo(printable(f"{name}, at {each.python}: found through {each.command}."))
    for install in installs:
        state = _APP_STATES[install.state].format(f"`fixserve enable --app {install.app}`")
        click.echo(printable(f"{install.app}, at {install.python}: {state}"))


def _describe(invocation: Invocation, server: Server, version: str | None) -> dict[str, Any]:
    """Return a server's entry in the listing. Its `version` is None if it is not installed."""
    settings = for_a_launch(invocation.settings)
    fixes = invocation.registry.fixes_of(server.name)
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
    for fix in fixes:
        if matches(fix, [fix_id]):
            _print_explanation(fix, invocation.registry.servers[fix.server])


def _print_explanation(fix: Fix, server: Server) -> None:
    seams = {f"{seam.target} {seam.versions}" for seam in fix.all_seams}
    hooks = (*fix.request_hooks, *fix.reply_hooks)
    affected = fix.affects or f">={server.oldest}"
    sections = {
        "symptom": textwrap.wrap(fix.symptom, 68),
        "remedy": textwrap.wrap(fix.remedy, 68),
        "affects": [f"{server.name} {affected}"],
        "tested": [f"up to {server.newest_tested}"] if server.newest_tested else [],
        "requires": list(fix.requires),
        "reports": list(fix.links),
        "hooks": [getattr(hook, "__name__", repr(hook)) for hook in hooks],
        "layers": list(fix.layers),
        "seams": sorted(seams),
    }
    click.echo(fix.id)
    for label, lines in sections.items():
        for index, line in enumerate(lines):
            heading = label if index == 0 else ""
            click.echo(f"  {heading:<9} {line}".rstrip())
