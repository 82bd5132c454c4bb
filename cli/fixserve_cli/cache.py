"""`fixserve cache`."""

import time
from dataclasses import asdict

import click

from fixserve import FixserveError
from fixserve.errors import printable, readable_size
from fixserve_cli.context import json_option
from fixserve_cli.tables import print_json, print_table
from fixserve_patches.shared.disk.folder import Folder
from fixserve_patches.shared.disk.listing import by_model


@click.command()
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
@json_option
def cache(action: str, as_json: bool) -> None:
    """List or clear the prompt caches on disk. Running servers only recompute what they lose."""
    folder = Folder()
    try:
        models = by_model(folder)
        if action == "clear":
            folder.clear()
    except OSError as error:
        raise FixserveError(f"Cannot {action} {folder.path}: {error}. Check its owner.") from None
    total = sum(model.bytes for model in models)
    if as_json:
        listed = [asdict(model) for model in models]
        print_json({"folder": str(folder.path), "bytes": total, "models": listed})
    elif action == "clear":
        click.echo(printable(f"Removed {readable_size(total)} from {folder.path}."))
    elif not models:
        click.echo(printable(f"There are no prompt caches in {folder.path}."))
    else:
        rows = (
            (
                each.server,
                each.model,
                str(each.files),
                readable_size(each.bytes),
                time.ctime(each.used),
            )
            for each in models
        )
        print_table("Prompt caches", ("server", "model", "files", "size", "last used"), rows)
        click.echo(printable(f"{readable_size(total)} in {folder.path}. They hold conversations."))
