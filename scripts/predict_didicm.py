"""The command `discreta didicm predict`, as a script."""

import sys

from discreta.cli import main

if __name__ == "__main__":
    main(["didicm", "predict", *sys.argv[1:]])
