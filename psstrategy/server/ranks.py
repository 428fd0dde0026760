"""Ranks in error messages."""

from collections.abc import Iterable


def format_awaited_ranks(ranks: Iterable[int]) -> str:
    """A wait that no worker causes is a wait for a cut, and so for a server."""
    return ", ".join(f"worker {rank}" for rank in ranks) or "another server"
