"""The command `discreta didicm eval`, as a script."""

import sys

from discreta.cli import main

if __name__ == "__main__":
    main(["didicm", "eval", *sys.argv[1:]])
