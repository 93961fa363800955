"""The command `discreta aquarius sample`, as a script."""

import sys

from discreta.cli import main

if __name__ == "__main__":
    main(["aquarius", "sample", *sys.argv[1:]])
