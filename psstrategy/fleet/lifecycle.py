"""The life cycle of a fleet process, from `init` to `run_server` or `stop_worker`."""

import os
from typing import Any

from psstrategy.bootstrap import connect
from psstrategy.fleet.roles import PaddleCloudRoleMaker, Role, RoleMaker, reject_collective
from psstrategy.fleet.table_optimizer import TableOptimizer
from psstrategy.optim import Optimizer
from psstrategy.strategy import DistributeTranspilerConfig, Strategy, as_strategy
from psstrategy.transport.security import ConnectionConfig
from psstrategy.worker import Job


class Fleet:
    """No connection is opened before `run_server` or `init_worker`."""

    def __init__(self) -> None:
        self._role_maker: RoleMaker | None = None
        self._job: Job | None = None
        self._optimizer: Any = None
        self._checkpoint_directory: str | None = None
        self._checkpoint_interval: float | None = None

    def init(self, role: RoleMaker | None = None, is_collective: bool = False) -> None:
        """Set the role, by default from the environment. A second call resets all state."""
        if not isinstance(role, RoleMaker | None):
            raise TypeError(
                "fleet.init takes a UserDefinedRoleMaker or a PaddleCloudRoleMaker, "
                f"not {type(role).__name__}"
            )
        reject_collective(is_collective)
        role_maker = role or PaddleCloudRoleMaker()
        self.stop_worker()
        self._role_maker, self._optimizer = role_maker, None
        self._checkpoint_directory = self._checkpoint_interval = None

    def distributed_optimizer(
        self, optimizer: Any, strategy: Strategy | DistributeTranspilerConfig, model: Any = None
    ) -> Any:
        """Return an optimizer that trains on the servers from `init_worker` on.

        That is a `DistributedOptimizer` for a PyTorch model or optimizer, and otherwise a
        `TableOptimizer`, for gradients in NumPy.
        """
        strategy = as_strategy(strategy)
        if self._job:
            raise RuntimeError("call fleet.distributed_optimizer before fleet.init_worker")
        if isinstance(optimizer, Optimizer) and model is None:
            self._optimizer = TableOptimizer(optimizer, strategy)
        elif isinstance(optimizer, Optimizer) or hasattr(optimizer, "param_groups"):
            from psstrategy.torch.deferred import DeferredOptimizer

            self._optimizer = DeferredOptimizer(optimizer, strategy, model)
        else:
            raise TypeError(
                "optimizer must come from psstrategy.optim or torch.optim, "
                f"not {type(optimizer).__name__}"
            )
        return self._optimizer

    def is_server(self) -> bool:
        return self._role.role == Role.SERVER

    def is_worker(self) -> bool:
        return self._role.role == Role.WORKER

    def is_first_worker(self) -> bool:
        return self.is_worker() and self._role.index == 0

    def worker_index(self) -> int:
        return self._role.index

    def worker_num(self) -> int:
        return self._job.num_workers if self._job else self._role.worker_count

    def server_index(self) -> int:
        return self._role.index

    def server_num(self) -> int:
        return len(self._role.endpoints)

    def server_endpoints(self, to_string: bool = False) -> list[str] | str:
        return ",".join(self._role.endpoints) if to_string else list(self._role.endpoints)

    def init_server(
        self,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: float | None = None,
    ) -> None:
        """The job saves to and resumes from `checkpoint_dir`, which all servers must share."""
        self._require_role(Role.SERVER, "init_server")
        self._checkpoint_directory = os.fspath(checkpoint_dir) if checkpoint_dir else None
        self._checkpoint_interval = checkpoint_every

    def run_server(self) -> None:
        """Serve until the last worker has stopped."""
        from psstrategy.server import ServerOptions, serve

        role = self._require_role(Role.SERVER, "run_server")
        options = ServerOptions(
            role.index,
            role.endpoints,
            role.worker_count,
            ConnectionConfig.from_env(),
            checkpoint_dir=self._checkpoint_directory,
            checkpoint_every=self._checkpoint_interval,
        )
        serve(options)

    def init_worker(self) -> Job:
        """Join the job. The model then has the servers' weights."""
        role = self._require_role(Role.WORKER, "init_worker")
        if not self._job:
            optimizer = self._optimizer
            worker_config = role.make_worker_config()
            self._job = connect(optimizer and optimizer.strategy, worker_config=worker_config)
            if optimizer:
                optimizer.attach_job(self._job)
        return self._job

    def job(self) -> Job:
        """Return the worker's `Job`, for `batches`, `save` and its other methods."""
        if not self._job:
            raise RuntimeError("this process has not joined a job: call fleet.init_worker() first")
        return self._job

    def barrier_worker(self) -> None:
        self.job().barrier()

    def stop_worker(self) -> None:
        """Leave the job, once all pushes are applied. The servers exit after the last worker."""
        job, self._job = self._job, None
        if job:
            job.close()

    @property
    def _role(self) -> RoleMaker:
        if not self._role_maker:
            raise RuntimeError("this process has no role: call fleet.init() first")
        return self._role_maker

    def _require_role(self, role: Role, method_name: str) -> RoleMaker:
        if self._role.role != role:
            role_name = role.name.lower()
            raise RuntimeError(
                f"only a {role_name} may call fleet.{method_name}(): check fleet.is_{role_name}()"
            )
        return self._role
