"""Starts the agent on an ssh host, where the package's path is unknown to the launcher."""

from psstrategy.launch.agent.daemon import main
from psstrategy.open_files import raise_open_file_limit

if __name__ == "__main__":
    raise_open_file_limit()
    main()
