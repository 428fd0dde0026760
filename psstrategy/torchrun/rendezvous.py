"""Passes the server's address and secrets from rank 0 to the other ranks, through torchrun's store.

The store is readable by anyone who reaches its port, and its keys may outlive a restart of the
workers, whose restart count can differ between nodes. So rank 0 offers a new public key, every
other rank answers that offer with its own, and the reply is encrypted for that pair.
"""

import base64
import contextlib
import datetime
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed
from cryptography.fernet import Fernet
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from psstrategy.errors import JobError, JobTimeoutError

_OFFER_KEY = "psstrategy/offer"
_POLL_INTERVAL_SECONDS = 0.02

Document = dict[str, Any]


class TorchrunRendezvous:
    """One exchange. Rank 0 must keep this object, because it may be the host of the store."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._deadline = time.monotonic() + timeout_seconds
        self._private_key = X25519PrivateKey.generate()
        self._public_key = self._private_key.public_key().public_bytes_raw().hex()
        timeout = datetime.timedelta(seconds=timeout_seconds)
        with _translate_errors():
            self._store, self._rank, self._worker_count = next(
                torch.distributed.rendezvous("env://", timeout=timeout)
            )

    def send_document(self, build_document: Callable[[set[str]], Document]) -> Document:
        """On rank 0. `build_document` gets the names by which the ranks know this host."""
        with _translate_errors():
            self._store.set(_OFFER_KEY, self._public_key)
            requests = list(map(self._wait_for_request, range(1, self._worker_count)))
        document = build_document({os.environ["MASTER_ADDR"], *(host for _, host in requests)})
        with _translate_errors():
            for public_key, _ in requests:
                reply = self._create_cipher(public_key).encrypt(json.dumps(document).encode())
                self._store.set(_format_key(self._public_key, public_key), reply.decode())
        return document

    def receive_document(self) -> Document:
        """On the other ranks. An offer from before a restart gets no reply, and is replaced."""
        store, offer = self._store, ""
        request = json.dumps([self._public_key, os.environ["MASTER_ADDR"]])
        with _translate_errors():
            while not store.check([reply_key := _format_key(offer, self._public_key)]):
                if store.check([_OFFER_KEY]):
                    offer = store.get(_OFFER_KEY).decode()
                    store.set(_format_key(offer, self._rank), request)
                self._sleep_or_time_out(awaited_rank=0)
            return json.loads(self._create_cipher(offer).decrypt(store.get(reply_key)))

    def _wait_for_request(self, rank: int) -> list[str]:
        """Return the rank's public key and its MASTER_ADDR."""
        while not self._store.check([key := _format_key(self._public_key, rank)]):
            self._sleep_or_time_out(rank)
        return json.loads(self._store.get(key))

    def _sleep_or_time_out(self, awaited_rank: int) -> None:
        """A blocking `get` would not let the script handle signals."""
        if time.monotonic() > self._deadline:
            raise JobTimeoutError(
                f"worker {self._rank} waited {self._timeout_seconds:g} s for worker "
                f"{awaited_rank}: under torchrun, every rank must call psstrategy.connect()"
            )
        time.sleep(_POLL_INTERVAL_SECONDS)

    def _create_cipher(self, peer_public_key: str) -> Fernet:
        peer_key = X25519PublicKey.from_public_bytes(bytes.fromhex(peer_public_key))
        shared_key = hashlib.sha256(self._private_key.exchange(peer_key)).digest()
        return Fernet(base64.urlsafe_b64encode(shared_key))


def _format_key(offer: str, name: str | int) -> str:
    return f"psstrategy/{offer}/{name}"


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except torch.distributed.DistError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise JobError(
            f"cannot use torchrun's store at {address}; if torchrun did not start this process, "
            f"unset TORCHELASTIC_RUN_ID: {error}"
        ) from None
