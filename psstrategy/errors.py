"""The exceptions of a job. Invalid arguments raise the built-in `ValueError` or `TypeError`."""


class JobError(RuntimeError):
    """The base class of the runtime errors of a job."""


class JobTimeoutError(JobError, TimeoutError):
    """A wait exceeded `rpc_deadline`. The message names the awaited workers or servers."""


class ServerLostError(JobError):
    """A server exited or stopped responding, and its state cannot be restored."""


class RefusedError(JobError):
    """A server rejected a client: wrong token, job or protocol version, or a rank in use."""


class ServerMemoryError(JobError, MemoryError):
    """A server has too little free memory for the new rows of a push. The push was not applied."""


class CheckpointError(JobError):
    """A checkpoint could not be written or read."""


class MismatchError(ValueError):
    """A strategy, table or loop differs from what another worker or the checkpoint has."""
