"""The peers' virtual environments, created on first use in a cache directory."""

import argparse
import os
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path


def add_cache_argument(parser: argparse.ArgumentParser) -> None:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser.add_argument(
        "--cache",
        type=Path,
        default=cache_home / "psstrategy-peers",
        help="directory for the peers' virtual environments",
    )


def ensure_environment(
    directory: Path,
    requirements: Sequence[str],
    *,
    share_torch: bool,
    requirements_without_dependencies: Sequence[str] = (),
) -> Path:
    """Return the interpreter of an environment with `requirements`, creating it if necessary.

    With `share_torch` it also imports this interpreter's packages, so that the peer uses the
    same PyTorch build as psstrategy.
    """
    interpreter, marker_path = directory / "bin" / "python", directory / "installed.txt"
    expected_marker = "\n".join(
        [
            sys.version,
            sys.prefix if share_torch else "",
            *requirements,
            *requirements_without_dependencies,
        ]
    )
    if marker_path.exists() and marker_path.read_text() == expected_marker:
        return interpreter
    print(f"Installing {' '.join(requirements)} into {directory}", file=sys.stderr, flush=True)
    venv.create(directory, clear=True, with_pip=True, symlinks=True)
    if share_torch:
        site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
        (site_packages / "shared.pth").write_text(sysconfig.get_path("purelib") + "\n")
    install_command = [str(interpreter), "-m", "pip", "install", "--quiet"]
    subprocess.run([*install_command, *requirements], check=True)
    if requirements_without_dependencies:
        subprocess.run(
            [*install_command, "--no-deps", *requirements_without_dependencies], check=True
        )
    marker_path.write_text(expected_marker)
    return interpreter
