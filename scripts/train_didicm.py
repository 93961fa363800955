"""The command `discreta didicm train`, as a script."""

import sys

from discreta.cli import main

if __name__ == "__main__":
    main(["didicm", "train", *sys.argv[1:]])
