"""A private copy of the user's files, in which trials run so that they overwrite nothing.

The copy of `/a/b` is `WORKSPACE/a/b`. Files are copied rather than linked, because a write would
follow a link, and native code such as `torch.save` cannot be intercepted.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from psstrategy.autotune.workspace_plan import WorkspacePlan, is_within, plan_workspace
from psstrategy.launch import JobSpec

_WORKSPACE_NAME = ".workspace"
_SYSTEM_DIRECTORIES = ("/dev", "/proc", "/sys")


class TrialWorkspace:
    """Copies the working directory, the script's directory and the paths in its arguments.

    The copy is made on first use, inside `results_directory`. `close` removes it.
    """

    def __init__(self, spec: JobSpec, results_directory: Path, shared_paths: Sequence[str]) -> None:
        self._working_directory = Path.cwd()
        self._results_directory = results_directory.resolve()
        self._directory = self._results_directory / _WORKSPACE_NAME
        self._shared_paths = {
            canonicalize(Path(path).expanduser())
            for path in (*shared_paths, *_SYSTEM_DIRECTORIES)
            for canonicalize in (_resolve_parent, Path.resolve)
        }
        self._roots = [self._working_directory]
        self._replacement_per_argument: dict[str, str] = {}
        # Ray uploads only the working directory, so its nodes could not see other copies.
        if spec.ray is None:
            script = os.fspath(spec.script)
            self._roots.append(_resolve_parent(Path(script)).parent)
            for argument in (script, *spec.script_args):
                self._add_argument(argument)
        self._plan: WorkspacePlan | None = None
        self._signature_per_copy: dict[Path, tuple[int, ...]] = {}

    def redirect_argument(self, argument: str) -> str:
        """Return the script's `argument`, with an absolute or `..` path replaced by its copy."""
        return self._replacement_per_argument.get(argument, argument)

    @contextlib.contextmanager
    def enter_directory(self) -> Iterator[None]:
        """Undo the previous trials' changes, and make the copy this process's working directory.

        Every launcher back end starts its workers in the launcher's working directory.
        """
        self._directory.mkdir(mode=0o700, exist_ok=True)
        if self._plan is None:
            self._plan = plan_workspace(
                self._roots,
                self._shared_paths,
                excluded_paths={self._results_directory, self._directory},
                free_bytes=shutil.disk_usage(self._directory).free,
            )
        self._remove_changed_paths(self._directory)
        self._create_missing_paths(self._plan)
        with contextlib.chdir(self._get_copy_path(self._working_directory)):
            yield

    def close(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def _add_argument(self, argument: str) -> None:
        """Register the path in an argument of the form `PATH` or `NAME=PATH`, if it has one."""
        path_prefixes = ("/", "..", "~/")
        value = argument if argument.startswith(path_prefixes) else argument.partition("=")[2]
        if not value.startswith(path_prefixes):
            return
        path = _resolve_parent(Path.home() / value[2:] if value[0] == "~" else Path(value))
        is_new_output = os.path.lexists(path.parent) and len(path.parts) > 2
        is_path = path != path.parent and (os.path.lexists(path) or is_new_output)
        if is_path and not is_within(path, self._shared_paths):
            self._roots.append(path)
            copy_path = f"{self._get_copy_path(path)}{'/' if value.endswith('/') else ''}"
            self._replacement_per_argument[argument] = argument.removesuffix(value) + copy_path

    def _get_copy_path(self, path: Path) -> Path:
        return self._directory / path.relative_to(path.anchor)

    def _remove_changed_paths(self, directory: Path) -> None:
        for path in list(directory.iterdir()):
            is_directory = stat.S_ISDIR(path.lstat().st_mode)
            if self._signature_per_copy.get(path) != _get_signature(path):
                (shutil.rmtree if is_directory else os.unlink)(path)
            elif is_directory:
                self._remove_changed_paths(path)

    def _create_missing_paths(self, plan: WorkspacePlan) -> None:
        paths = [*sorted(plan.directories), *plan.copied_files]
        for path in [*paths, *plan.shared_paths, *plan.target_per_link]:
            if os.path.lexists(copy_path := self._get_copy_path(path)):
                continue
            if path in plan.directories:
                copy_path.mkdir()
            elif path in plan.shared_paths:
                copy_path.symlink_to(path)
            elif path in plan.target_per_link:
                copy_path.symlink_to(self._get_copy_path(plan.target_per_link[path]))
            elif path.exists():  # The user may have deleted it during the search.
                shutil.copy2(path, copy_path)
            else:
                continue
            self._signature_per_copy[copy_path] = _get_signature(copy_path)


def _resolve_parent(path: Path) -> Path:
    """Return the canonical absolute path, except that a final symbolic link is not followed."""
    if path.name in ("", ".."):
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def _get_signature(path: Path) -> tuple[int, ...]:
    """A write changes it, because a copy starts with the original's modification time."""
    status = path.lstat()
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns
