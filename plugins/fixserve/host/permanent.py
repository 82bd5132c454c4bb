"""Makes activation permanent for one environment, by adding files and changing none.

The stub is copied in, so that it can still warn when fixserve itself has gone.
"""

import shutil
from pathlib import Path

from fixserve.errors import FixserveError
from fixserve.host.interpreter import ask
from fixserve.host.launch import BOOT_DIRECTORY, lent_paths, watched_packages
from fixserve.host.registry import Registry

_NAME = "_fixserve_enabled"
_SITE_PACKAGES = "import sysconfig; answer = sysconfig.get_path('purelib')"
_COMPILE = "import py_compile; answer = py_compile.compile(sys.argv[1], doraise=True)"


def enable(python: str, registry: Registry) -> Path:
    """Return the .pth file that now activates fixserve for `python`."""
    trigger, package = _files(python)
    stub = Path(BOOT_DIRECTORY, "_fixserve_boot.py").read_text(encoding="utf-8")
    call = f"install({watched_packages(registry)!a}, {lent_paths()!a}, False)"
    try:
        _remove(trigger, package)
        package.mkdir()
        (package / "__init__.py").write_text(f"{stub}\n\n{call}\n", encoding="utf-8")
        ask(python, _COMPILE, str(package / "__init__.py"))
        trigger.write_text(f"import {_NAME}\n", encoding="ascii")
    except OSError as error:
        shutil.rmtree(package, ignore_errors=True)
        raise _unwritable(trigger, error) from None
    return trigger


def disable(python: str) -> bool:
    """Return whether there was anything to remove."""
    trigger, package = _files(python)
    try:
        return _remove(trigger, package)
    except OSError as error:
        raise _unwritable(trigger, error) from None


def _files(python: str) -> tuple[Path, Path]:
    site_packages = Path(ask(python, _SITE_PACKAGES))
    return site_packages / f"{_NAME}.pth", site_packages / _NAME


def _remove(trigger: Path, package: Path) -> bool:
    found = trigger.exists() or package.exists()
    trigger.unlink(missing_ok=True)
    if package.exists():
        shutil.rmtree(package)
    return found


def _unwritable(trigger: Path, error: OSError) -> FixserveError:
    return FixserveError(
        f"Cannot write in {trigger.parent}: {error.strerror}. Run this as its owner, or use "
        "`fixserve run`, which writes nothing there."
    )
