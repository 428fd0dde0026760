"""Observe a worker's round trips."""

from psstrategy.worker.protocol_hooks import RequestPhase


def is_commit(event):
    """Whether `event` precedes a request that commits a push."""
    is_shard_request = event.phase is RequestPhase.BEFORE_SEND and event.shard_index is not None
    return is_shard_request and bool(event.request.commit_sequence_number)


def record_round_trips(job, shard_indices=(0,)):
    """Return a list that gets "push", "pull dense" or "pull rows" per request to those shards."""
    round_trips = []

    def record_request(event):
        if event.phase is not RequestPhase.BEFORE_SEND or event.shard_index not in shard_indices:
            return
        if is_commit(event):
            round_trips.append("push")
        elif event.request.pull.lookups:
            round_trips.append("pull rows")
        elif event.request.pull.dense_table_ids:
            round_trips.append("pull dense")

    job.probe.add_hook(record_request)
    return round_trips
