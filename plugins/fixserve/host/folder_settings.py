"""Keeps the fixserve.toml of the current folder from changing what only the user may change.

That file may have come with a repository, so it is trusted less than the user's own.
"""

from collections.abc import Sequence
from dataclasses import replace

from fixserve.errors import FixserveError
from fixserve.fix import Fix
from fixserve.host.selection import turned_off
from fixserve.host.settings import Settings

_DISK_CACHE = "disk_cache_bytes"
_CHANGES_DISK_CACHE = "change the disk cache"


def check_folder_file(settings: Settings, fixes: Sequence[Fix]) -> None:
    """Raise an error for the first key that turns a guard off or changes the disk cache."""
    if settings.folder_file is None:
        return
    path = settings.folder_file.path
    before = Settings(**settings.user_file.values) if settings.user_file else Settings()
    for key, value in settings.folder_file.values.items():
        after = replace(before, **{key: value})
        if harm := _harm(before, after, fixes):
            raise FixserveError(
                f"{key} in {path} would {harm}, which a folder's file may not do. "
                f"If you trust the file, name it: fixserve --config {path.name} ..."
            )
        before = after


def _harm(before: Settings, after: Settings, fixes: Sequence[Fix]) -> str | None:
    """Return what the change of settings would do that is not allowed, if anything."""
    if after.disk_cache_bytes != before.disk_cache_bytes:
        return _CHANGES_DISK_CACHE
    if after.api_key != before.api_key:
        return "set the API key"
    if after.in_process and not before.in_process:
        return "turn off the gateway and its guards"
    if before.strict and not after.strict:
        return "turn off strict mode"
    off_before = turned_off(fixes, before)
    off_after = turned_off(fixes, after)
    newly_off = off_after - off_before
    if guards := [fix.name for fix in fixes if fix.is_guard and fix.id in newly_off]:
        return f"turn off the guard {guards[0]}"
    switched = off_after ^ off_before
    if any(fix.setting == _DISK_CACHE and fix.id in switched for fix in fixes):
        return _CHANGES_DISK_CACHE
    return None
