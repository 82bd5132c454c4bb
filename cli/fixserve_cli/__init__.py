"""The command line: parse, call, print."""

import sys

# Here, because the commands import modules that only Linux and macOS have.
if sys.platform == "win32":
    raise SystemExit(
        "Error: On Windows, fixserve needs WSL. Run `wsl --install`, and install fixserve and "
        "the server in that Linux."
    )
