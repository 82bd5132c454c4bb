"""Reads the command line of the server that this runs in."""

import sys


def is_on_the_command_line(flag: str) -> bool:
    """A flag's value does not tell, since it may be the default. argparse takes any prefix."""
    given = (word.partition("=")[0] for word in sys.argv[1:])
    return any(len(word) > len("--") and flag.startswith(word) for word in given)
