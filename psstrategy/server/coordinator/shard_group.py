"""The coordinator's calls to the shards. Every call is idempotent."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Protocol

from psstrategy.retry import RetryPolicy, await_with_retries
from psstrategy.transport.errors import SessionInterruptedError, is_unreachable
from psstrategy.transport.rpc.channel import AsyncChannel
from psstrategy.transport.rpc.methods import BoundMethod, Request, Response, UnaryMethod
from psstrategy.transport.security import ConnectionConfig

METADATA_SHARD_INDEX = 0
"""The shard that workers send push metadata to."""

_DEFAULT_RETRY_SECONDS = 0.5
_RETRY_DELAY_SECONDS = 0.005
_CONNECT_TIMEOUT_SECONDS = 0.05


class ShardStub(Protocol):
    async def call(
        self, method: UnaryMethod[Request, Response], request: Request, retry_seconds: float
    ) -> Response:
        """Retries for `retry_seconds` while the shard is unreachable."""

    async def close(self) -> None: ...


class LocalShardStub:
    """Calls the RPC handlers of a shard on the same event loop, without serialization."""

    def __init__(self, bound_methods: Iterable[BoundMethod]) -> None:
        self._handler_per_method = {bound.method: bound.handler for bound in bound_methods}

    async def call(
        self, method: UnaryMethod[Request, Response], request: Request, retry_seconds: float
    ) -> Response:
        return await self._handler_per_method[method](request)

    async def close(self) -> None:
        """There is no connection to close."""


class RemoteShardStub:
    def __init__(self, shard_index: int, address: str, config: ConnectionConfig) -> None:
        self._channel = AsyncChannel(shard_index, address, config)

    async def call(
        self, method: UnaryMethod[Request, Response], request: Request, retry_seconds: float
    ) -> Response:
        return await await_with_retries(
            lambda: self._channel.call(method, request),
            RetryPolicy(is_unreachable, _RETRY_DELAY_SECONDS, timeout_seconds=retry_seconds),
            before_retry=lambda: self._channel.try_connect(_CONNECT_TIMEOUT_SECONDS),
        )

    async def close(self) -> None:
        await self._channel.close()


class ShardGroup:
    def __init__(self, stubs: Sequence[ShardStub], coordinator_address: str = "") -> None:
        self.coordinator_address = coordinator_address
        self.shard_count = len(stubs)
        self._stubs = stubs

    async def call_shard(
        self,
        shard_index: int,
        method: UnaryMethod[Request, Response],
        request: Request,
        retry_seconds: float = _DEFAULT_RETRY_SECONDS,
    ) -> Response:
        try:
            return await self._stubs[shard_index].call(method, request, retry_seconds)
        except SessionInterruptedError as error:
            error.server_index = shard_index
            raise

    async def scatter_requests(
        self,
        method: UnaryMethod[Request, Response],
        requests: Sequence[Request],
        retry_seconds: float = _DEFAULT_RETRY_SECONDS,
    ) -> list[Response]:
        """Send each shard its own request. Raises the first error after all calls have ended."""
        calls = (
            self.call_shard(shard_index, method, request, retry_seconds)
            for shard_index, request in enumerate(requests)
        )
        responses = []
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            responses.append(result)
        return responses

    async def broadcast_request(
        self, method: UnaryMethod[Request, Response], request: Request
    ) -> list[Response]:
        return await self.scatter_requests(method, [request] * self.shard_count)

    async def close(self) -> None:
        for stub in self._stubs:
            await stub.close()
