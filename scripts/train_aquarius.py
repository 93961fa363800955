"""The command `discreta aquarius train`, as a script."""

import sys

from discreta.cli import main

if __name__ == "__main__":
    main(["aquarius", "train", *sys.argv[1:]])
