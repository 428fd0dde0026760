import asyncio
import contextlib
import threading

import numpy as np

from psstrategy.serving.remote.process import ReaderServerOptions, run_reader_server
from psstrategy.tables import DenseSpec
from psstrategy.transport.security import ConnectionConfig
from tests.cluster import reserve_address

TOKEN = "serving secret"
PROBE_IDS = np.array([*range(-5, 1000), -(2**63), 2**63 - 1])


def dump_model(model):
    """What a reader must show for a `ShardedModel`, bit for bit."""
    return {
        spec.name: model.read_dense(spec.name)[0].tobytes()
        if isinstance(spec, DenseSpec)
        else model.read_rows(spec.name, PROBE_IDS).tobytes()
        for spec in model.specs
    }


def dump_version(version):
    rows = version.lookup_many(dict.fromkeys(version.sparse_specs, PROBE_IDS))
    return {name: values.tobytes() for name, values in {**version.dense, **rows}.items()}


def delete_rows(model, ids):
    for tables in model.sparse_tables:
        for table in tables.values():
            table.delete_rows(np.array(ids, np.int64))


class ReaderServers(contextlib.ExitStack):
    """Read-only servers on a thread. Server i follows `urls[i]`."""

    def __init__(self, urls, tls=None, **options):
        super().__init__()
        self.addresses = [reserve_address(self) for _ in urls]
        self._urls, self._options, self._exits = urls, options, {}
        self._config = ConnectionConfig(TOKEN, tls)
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self.callback(self._loop.close)
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self.callback(lambda: [self.stop_server(index) for index in list(self._exits)])
        for index in range(len(urls)):
            self.start_server(index)

    def start_server(self, index):
        options = ReaderServerOptions(
            str(self._urls[index]),
            self.addresses,
            index,
            self._config,
            refresh_interval_seconds=0.01,
            **self._options,
        )
        self._exits[index] = exits = contextlib.AsyncExitStack()
        self._run_coroutine(exits.enter_async_context(run_reader_server(options)))

    def stop_server(self, index):
        self._run_coroutine(self._exits.pop(index).aclose())

    def _run_coroutine(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
