"""The command `discreta aquarius pack`, as a script."""

import sys

from discreta.cli import main

if __name__ == "__main__":
    main(["aquarius", "pack", *sys.argv[1:]])
