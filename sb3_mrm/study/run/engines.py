"""What a runner needs of the place where runs execute. ``local.py`` and ``cluster.py`` are the two places."""

import gc
import pickle
import sys
import traceback
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle

from sb3_mrm.study.folder import Record, RunError

OnProgress = Callable[[float], None]


class StoppedError(Exception):
    """The engine was closed before the run ended."""


class Engine(ABC):
    """Closing it stops whatever still runs. ``threads`` has one for each job, to call ``execute`` from."""

    def __init__(self, jobs: int) -> None:
        self.jobs, self.threads = jobs, ThreadPoolExecutor(jobs)
        self._listeners: dict[str, OnProgress] = {}
        self._closed = False

    def execute(self, run: Any, on_progress: OnProgress) -> Record:
        """Wait for a run's record."""
        key = f"run-{uuid.uuid4().hex}"
        self._listeners[key] = on_progress
        try:
            outcome = self._outcome(cloudpickle.dumps(run), run.sources, key)
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        del self._listeners[key]
        if isinstance(outcome, str):
            raise StoppedError if self._closed else RunError(outcome)
        return outcome

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self._closed = True
        self._stop()
        self.threads.shutdown()

    def _relay(self, key: str, done: float) -> None:
        if listener := self._listeners.get(key):
            listener(done)

    @abstractmethod
    def _outcome(self, pickled_run: bytes, sources: dict[str, bytes], key: str) -> Record | str:
        """Have a worker ``attempt`` the run."""

    @abstractmethod
    def _stop(self) -> None: ...


def attempt(pickled_run: bytes, on_progress: OnProgress) -> Record | str:
    """In a worker: the run's record, or the traceback of what went wrong."""
    try:
        return pickle.loads(pickled_run)(on_progress)
    except (Exception, SystemExit):
        return traceback.format_exc()
    finally:
        sys.stdout.flush()
        gc.collect()  # a model and its callbacks refer to each other, and hold the buffer
