"""`python -m nbtensor`."""

import sys

from nbtensor.cli import main

if __name__ == "__main__":
    sys.exit(main())
