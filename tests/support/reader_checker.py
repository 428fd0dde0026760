"""Follows a running job, and compares each version of a reader with a restore of its checkpoint."""

import contextlib
import threading

import numpy as np

from psstrategy.checkpoint import CheckpointDirectory
from psstrategy.checkpoint.restore import restore_shard
from psstrategy.checkpoint.storage import Storage
from psstrategy.errors import CheckpointError
from psstrategy.serving import ModelReader
from psstrategy.tables import SparseShard


class ReaderChecker(threading.Thread):
    """A context manager. A version whose checkpoint is pruned before the restore is not counted."""

    def __init__(self, checkpoint_directory):
        super().__init__(daemon=True)
        self.checked_count, self.violations = 0, []
        self._path, self._stop_event = checkpoint_directory, threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self.join()

    def run(self):
        try:
            self._path.mkdir(exist_ok=True)
            reader = ModelReader(self._path)
            while not self._stop_event.wait(0.1):
                if reader.refresh():
                    with contextlib.suppress(CheckpointError):
                        self._check_version(reader.get_version())
        except Exception as error:
            self.violations.append(f"the reader raised {error!r}")

    def _check_version(self, version):
        manifest = CheckpointDirectory(self._path).read_manifest(version.checkpoint_name)
        tables = {spec.name: SparseShard(spec) for spec in manifest.specs if spec.kind == "sparse"}
        ranges = {spec.name: (0, spec.size) for spec in manifest.specs if spec.kind == "dense"}
        states = restore_shard(Storage(self._path, 10), manifest, ranges, tables)
        is_equal = {
            name: np.array_equal(version.dense[name].ravel(), state.values)
            for name, state in states.items()
        }
        for name, table in tables.items():
            ids = np.union1d(table.list_ids(), version.list_ids(name))
            table.lookup(ids, expected := np.empty((len(ids), table.spec.dim), np.float32))
            is_equal[name] = np.array_equal(version.lookup(name, ids), expected)
        self.checked_count += 1
        self.violations += [
            f"the reader's {name!r} differs from {manifest.name}"
            for name in is_equal
            if not is_equal[name]
        ]
