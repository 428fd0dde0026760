"""The results directory, and the log of trials from which a search resumes."""

import fcntl
import itertools
import json
import threading
from collections import defaultdict, deque
from pathlib import Path

from psstrategy.autotune.trial import Trial
from psstrategy.autotune.trial_config import TrialConfig

SUMMARY_FILE = "summary.txt"
BEST_STRATEGY_FILE = "strategy_optimal.toml"
BEST_CONFIG_FILE = "ds_config_optimal.json"
BEST_COMMAND_FILE = "cmd_optimal.txt"
_LOG_FILE = "trials.jsonl"
_RESULT_FILES = (SUMMARY_FILE, BEST_STRATEGY_FILE, BEST_CONFIG_FILE, BEST_COMMAND_FILE, _LOG_FILE)


class TrialLog:
    """Locks the results directory for one search. It archives old results and deletes nothing.

    With `resume`, it loads the trials of a previous search that has the same `fingerprint`.
    """

    def __init__(
        self, results_directory: Path, config_directory: Path, fingerprint: str, *, resume: bool
    ) -> None:
        # Absolute, because the working directory changes while trials run.
        self._results_directory = results_directory.resolve()
        self._config_directory = config_directory.resolve()
        for directory in (results_directory, config_directory):
            directory.mkdir(parents=True, exist_ok=True)
        self._lock_file = (results_directory / ".tuning.lock").open("a")
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise ValueError(
                f"another search uses {results_directory}: choose another results_dir"
            ) from None
        self._thread_lock = threading.Lock()
        self._header = json.dumps({"search": fingerprint})
        self._pending_lines: list[str] = []
        self._resumed_trials: dict[TrialConfig, deque[Trial]] = defaultdict(deque)
        entries = self._read_entries() if resume else []
        self._has_baseline = any(trial.target for _, trial in entries)
        if self._has_baseline:
            for requested_config, trial in entries:
                self._resumed_trials[requested_config].append(trial)
        self.resumed_trial_count = len(entries) if self._has_baseline else 0
        self.archive_directory = None if self._has_baseline else self._archive_results()

    def has_resumed_trial(self, requested_config: TrialConfig) -> bool:
        return bool(self._resumed_trials[requested_config])

    def pop_resumed_trial(self, requested_config: TrialConfig) -> Trial | None:
        """Return the next trial that the previous search ran for `requested_config`, or None."""
        trials = self._resumed_trials[requested_config]
        return trials.popleft() if trials else None

    def append_trial(self, requested_config: TrialConfig, trial: Trial) -> None:
        entry = {"asked": requested_config.to_record(), "trial": trial.to_record()}
        with self._thread_lock:
            self._pending_lines.append(json.dumps(entry))
            # Failures are not stored until a baseline succeeds: their cause is probably the
            # environment, and they must run again once the user has fixed it.
            if not self._has_baseline and trial.target is not None:
                self._has_baseline = True
                self._pending_lines.insert(0, self._header)
            if self._has_baseline:
                with (self._results_directory / _LOG_FILE).open("a", encoding="utf-8") as file:
                    # The newline comes first, in case a kill truncated the last line.
                    file.writelines(f"\n{line}" for line in self._pending_lines)
                self._pending_lines.clear()

    def create_trial_directory(self) -> tuple[Path, Path]:
        """Return a new directory for a trial, and an unused path for its config file."""
        with self._thread_lock:
            paths = (
                (self._results_directory / name, self._config_directory / f"{name}.json")
                for name in map("trial-{}".format, itertools.count(1))
            )
            directory, config_path = next(pair for pair in paths if not any(map(Path.exists, pair)))
            directory.mkdir()
        return directory, config_path

    def close(self) -> None:
        self._lock_file.close()

    def _read_entries(self) -> list[tuple[TrialConfig, Trial]]:
        path = self._results_directory / _LOG_FILE
        lines = path.read_text("utf-8", "replace").strip().splitlines() if path.is_file() else []
        if lines[:1] != [self._header]:
            return []
        entries = []
        for line in lines[1:]:
            try:
                entry = json.loads(line)
                requested_config = TrialConfig.from_record(entry["asked"])
                entries.append((requested_config, Trial.from_record(entry["trial"])))
            except (ValueError, KeyError, TypeError):
                continue  # The trial of a corrupt line runs again.
        return entries

    def _archive_results(self) -> Path | None:
        directory = self._results_directory
        if not (names := [name for name in _RESULT_FILES if (directory / name).exists()]):
            return None
        candidates = (directory / f"earlier-{number}" for number in itertools.count(1))
        archive_directory = next(path for path in candidates if not path.exists())
        archive_directory.mkdir()
        for name in names:
            (directory / name).rename(archive_directory / name)
        return archive_directory
