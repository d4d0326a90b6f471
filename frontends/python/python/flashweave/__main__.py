"""The `flashweave` command."""

import os
import signal
import sys

from . import _native


def main() -> None:
    # Python's handler only sets a flag, which the command would never look at.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    name = "flashweave" if __name__ == "__main__" else sys.argv[0]
    # Without -P, a folder named flashweave in the working directory would be run instead.
    launcher = [sys.executable, "-P", "-m", "flashweave"]
    os._exit(_native.main([name, *sys.argv[1:]], launcher))


if __name__ == "__main__":
    main()
