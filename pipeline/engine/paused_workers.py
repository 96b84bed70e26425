"""Detection of workers that Dask has paused for high memory use.

A paused worker starts no task, and Dask does not reliably reassign the tasks that are queued on it. One whose
memory is held by a loaded network never resumes.
"""

import logging
import time
from typing import Any

from rcnn.stages.common.errors import RcnnError

logger = logging.getLogger(__name__)

PAUSE_TIMEOUT_SECONDS = 60.0


class PausedWorkerMonitor:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._reported_addresses: set[str] = set()
        self._stall_start_time: float | None = None

    def find_blocked_tasks(self) -> set[str]:
        """Report newly paused workers, and return the keys of the tasks to resubmit to the running ones.

        Raises RcnnError once all workers have been paused and idle for `PAUSE_TIMEOUT_SECONDS`.
        """
        workers = self._client.scheduler_info(n_workers=-1).get("workers", {})
        paused = {address: worker for address, worker in workers.items() if worker["status"] == "paused"}
        for address in sorted(paused.keys() - self._reported_addresses):
            logger.warning(f"Dask has paused the worker at {address}, which is near its --memory-limit.")
        self._reported_addresses.update(paused)
        # A task that is still executing may free memory when it ends.
        idle_addresses = [
            address
            for address, worker in paused.items()
            if not worker["metrics"]["task_counts"].get("executing")
        ]
        self._check_stall_timeout(is_stalled=0 < len(idle_addresses) == len(workers))
        if not idle_addresses or len(paused) == len(workers):
            return set()
        task_keys = self._client.processing()
        return {key for address in idle_addresses for key in task_keys.get(address, ())}

    def _check_stall_timeout(self, *, is_stalled: bool) -> None:
        if not is_stalled:
            self._stall_start_time = None
        elif self._stall_start_time is None:
            self._stall_start_time = time.monotonic()
        elif time.monotonic() - self._stall_start_time >= PAUSE_TIMEOUT_SECONDS:
            raise RcnnError(
                f"All workers have been paused for lack of memory for {PAUSE_TIMEOUT_SECONDS:g} s. "
                "Restart them with a higher --memory-limit or fewer --nthreads. "
                "Finished work is kept, and the same command resumes."
            )
