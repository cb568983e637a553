"""The `uopc` command."""

import signal
import sys

from ._native import command


def main() -> int:
    # Python's own handler would wait for the command to return.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return 0 if command(["uopc", *sys.argv[1:]]) else 1


if __name__ == "__main__":
    sys.exit(main())
