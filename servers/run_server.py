"""Start one server by hand. Takes the options of `psstrategy serve`.

python servers/run_server.py --servers 127.0.0.1:7000 --workers 2
"""

import sys

from psstrategy.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
