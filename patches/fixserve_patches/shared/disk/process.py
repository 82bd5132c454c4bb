"""The disk cache's state in this process, which all loaded models share."""

from dataclasses import dataclass, field

from fixserve.host.activation import current_settings
from fixserve_patches.shared.disk.allowance import WriteAllowance
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.folder import Folder
from fixserve_patches.shared.disk.identity import digest
from fixserve_patches.shared.disk.running_prompts import RunningPrompts
from fixserve_patches.shared.disk.write_queue import WriteQueue


@dataclass(frozen=True)
class DiskState:
    """Holds what the disk cache keeps for a whole process.

    What belongs to a model is in `CacheFiles`.
    """

    allowance: WriteAllowance = field(default_factory=WriteAllowance)
    write_queue: WriteQueue = field(default_factory=WriteQueue)
    running_prompts: RunningPrompts = field(default_factory=RunningPrompts)


DISK = DiskState()


def open_cache_files(fix_id: str, model: str, *identity: object) -> CacheFiles:
    """Return the cache files of a model that a server in this process has loaded.

    `identity` is all that its states depend on. The choice of fixes may change them too.
    """
    settings = current_settings()
    return CacheFiles(
        folder=Folder(settings.disk_cache_bytes or 0),
        identity=digest(fix_id, sorted(settings.only), sorted(settings.disable), *identity),
        fix_id=fix_id,
        about={"server": fix_id.partition(".")[0], "model": model},
        allowance=DISK.allowance,
    )
