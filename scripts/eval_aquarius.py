"""The command `discreta aquarius eval`, as a script."""

import sys

from discreta.cli import main

if __name__ == "__main__":
    main(["aquarius", "eval", *sys.argv[1:]])
