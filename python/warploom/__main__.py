"""The `warploom` command."""

import signal
import sys

from warploom import _core


def main() -> None:
    # The command runs in C++, where Python's handler would never get to see Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_core.run_command(sys.argv[1:]))


if __name__ == "__main__":
    main()
