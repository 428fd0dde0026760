"""`python -m psstrategy`, equivalent to the `psstrategy` command."""

import sys

from psstrategy.cli import main

if __name__ == "__main__":
    sys.exit(main())
