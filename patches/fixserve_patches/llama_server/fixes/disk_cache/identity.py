"""Names all that the states of a running llama-server depend on."""

import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.instance import Instance
from fixserve_patches.shared.disk.identity import digest, fingerprint, model_files

# Any other flag, variable or key may change a state.
_HARMLESS = re.compile(
    r"(-+|llama.(arg.)?)?(host|port|a|alias|api.key.*|ssl.*|log.*|verbos.*|l?v|metrics|t|tb"
    r"|threads.*|slot.save.path|(no.)?(slots|warmup|webui)|cram|cache.ram|temp|top.[kp]|min.p"
    r"|seed|cache)",
    re.IGNORECASE,
)


def identity_of(instance: Instance, binary: str, adapters: list[Body]) -> str | None:
    """Return a digest of the model, its settings and the build.

    Return None if a file has changed since the process began, which may have read the earlier one.
    """
    settings = [each for each in instance.flags.everything() if not _HARMLESS.fullmatch(each[0])]
    # A value may list files, each with a scale.
    words = [part for each in settings for value in each[1:] for part in re.split("[,:]", value)]
    named = [instance.setup.model_path, *words, *(value for each in settings for value in each[1:])]
    weights = {file for name in named if _is_gguf(name) for file in model_files(name)}
    engine = [Path(binary), *Path(binary).resolve().parent.glob("lib*")]
    files = fingerprint(sorted(weights))
    changed_at = max((int(str(each[-1])) for each in files), default=0) / 1e9
    if not files or changed_at > _started_at(instance):
        return None
    # Files that earlier releases of fixserve wrote with adapters may hold a state of other scales.
    # They were named after the bare list of adapters, so this form makes them misses.
    scales = ("scales", adapters) if adapters else None
    return digest(settings, files, fingerprint(sorted(engine)), instance.setup.build, scales)


def _is_gguf(name: str) -> bool:
    with suppress(OSError, ValueError), open(name if os.path.isfile(name) else "", "rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _started_at(instance: Instance) -> float:
    """Return when the model's process began, or 0 if it cannot be found."""
    if instance.name is None:
        return instance.process.started_at
    with suppress(psutil.Error):
        for process in psutil.Process(instance.process.pid).children():
            with suppress(psutil.Error):
                if process.cmdline()[1:] == list(instance.arguments or ())[1:]:
                    own = psutil.Process(instance.process.pid).create_time()
                    return instance.process.started_at + float(process.create_time() - own)
    return 0
