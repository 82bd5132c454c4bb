"""Makes activation permanent for one environment, by adding files and changing none.

The stub is copied in, so that it can still warn when fixserve itself has gone.
"""

import os
import re
import shutil
import zlib
from pathlib import Path

from fixserve.errors import FixserveError
from fixserve.host.interpreter import ask
from fixserve.host.launch import BOOT_DIRECTORY, lent_paths, watched_packages
from fixserve.host.registry import Registry

_NAME = "_fixserve_enabled"
_PLACES = """
import site, sysconfig
answer = sys.prefix, sysconfig.get_path('purelib'), site.ENABLE_USER_SITE and site.USER_SITE
"""
_COMPILE = "import py_compile; answer = py_compile.compile(sys.argv[1], doraise=True)"


def enable(python: str, registry: Registry) -> Path:
    """Activate fixserve for every program of `python`, and return the .pth file that does it."""
    pth_file, package, line = _files(python)
    stub = Path(BOOT_DIRECTORY, "_fixserve_boot.py").read_text(encoding="utf-8")
    call = f"install({watched_packages(registry)!a}, {lent_paths()!a}, False)"
    try:
        _remove(pth_file, package)
        package.mkdir(parents=True)
        (package / "__init__.py").write_text(f"{stub}\n\n{call}\n", encoding="utf-8")
        ask(python, _COMPILE, str(package / "__init__.py"))
        pth_file.write_text(f"{line}\n", encoding="ascii")
    except OSError as error:
        shutil.rmtree(package, ignore_errors=True)
        raise _unwritable(pth_file, error) from None
    return pth_file


def disable(python: str) -> bool:
    """Undo `enable`, and return whether there was anything to remove."""
    pth_file, package, _ = _files(python)
    try:
        return _remove(pth_file, package)
    except OSError as error:
        raise _unwritable(pth_file, error) from None


def is_enabled(python: str) -> bool:
    pth_file, package, _ = _files(python)
    return pth_file.exists() and (package / "__init__.py").exists()


def _files(python: str) -> tuple[Path, Path, str]:
    """Return the .pth file, the stub's folder, and the line that the .pth file holds."""
    prefix, site_packages, user_site = ask(python, _PLACES)
    bundle = re.match(r".*?\.app/Contents/", site_packages)
    if bundle and user_site and not Path(site_packages, f"{_NAME}.pth").exists():
        # A file in a macOS bundle would break its signature, so the user's own folder is used.
        # Other Pythons read that folder too, so the line checks which Python runs it.
        folder = user_site
        name = f"{_NAME}_{zlib.crc32(os.fsencode(prefix)):08x}"
        line = f"import sys; sys.prefix.startswith({bundle[0]!a}) and __import__({name!a})"
    else:
        folder = site_packages
        name = _NAME
        line = f"import {_NAME}"
    return Path(folder, f"{name}.pth"), Path(folder, name), line


def _remove(pth_file: Path, package: Path) -> bool:
    found = pth_file.exists() or package.exists()
    pth_file.unlink(missing_ok=True)
    if package.exists():
        shutil.rmtree(package)
    return found


def _unwritable(pth_file: Path, error: OSError) -> FixserveError:
    return FixserveError(
        f"Cannot write in {pth_file.parent}: {error.strerror}. Run this as its owner, or use "
        "`fixserve run`, which writes nothing there."
    )
