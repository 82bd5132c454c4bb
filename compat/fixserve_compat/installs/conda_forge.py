"""A script that installs packages from conda-forge: conda_forge.py FOLDER REQUIREMENT..."""

import asyncio
import os
import sys


async def install(folder: str, *specs: str) -> None:
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(records, target_prefix=folder, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install(*sys.argv[1:]))
    except Exception as error:
        sys.exit(str(error))
    # rattler's threads may still call into Python, which crashes one that is shutting down.
    os._exit(0)
