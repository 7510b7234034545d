"""`python -m dpcheck`."""

import os
import sys

if __name__ == "__main__":
    # Python searches the working directory first, where a user's `random.py` would hide the real one.
    if sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))

    from dpcheck.cli import main

    main(prog_name="dpcheck")
