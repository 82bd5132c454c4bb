"""Reads the command line of the server that this runs in."""

import sys


def is_on_the_command_line(flag: str) -> bool:
    """Return whether the user gave a flag, in full or as any prefix, which argparse accepts.

    The parsed value cannot show this, since it may be the default.
    """
    given = (word.partition("=")[0] for word in sys.argv[1:])
    return any(len(word) > len("--") and flag.startswith(word) for word in given)
