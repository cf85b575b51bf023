"""Where runs execute: in processes on this machine, or on a Dask cluster.

An engine's ``execute`` blocks until the run ends, and up to ``jobs`` threads may call it at once.
"""

import gc
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import cloudpickle

from sb3_mrm.errors import Location
from sb3_mrm.extras import require
from sb3_mrm.study import user_code

if TYPE_CHECKING:
    from sb3_mrm.study.run import Run

OnProgress = Callable[[float], None]
_CONTEXT: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")


class RunError(RuntimeError):
    """A run raised an error or its process died. The message is the traceback."""

    @property
    def summary(self) -> str:
        """The error's type and text, without the frames."""
        lines = str(self).rstrip().splitlines()
        frames = [index for index, line in enumerate(lines) if line.startswith('  File "')]
        return next((line for line in lines[frames[-1] if frames else 0 :] if line[:1].strip()), lines[-1])


class StoppedError(Exception):
    """The engine was closed before the run ended."""


def warm_up() -> None:
    """Start importing PyTorch once for all workers, while this process does the same for itself."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if os.name == "posix":
        from multiprocessing import forkserver

        _CONTEXT.set_forkserver_preload(["sb3_mrm.study.run", "sb3_mrm.dqn", "torch._dynamo"])
        forkserver.ensure_running()


class LocalEngine:
    """Long-lived worker processes. One that dies takes no other run with it, and is replaced."""

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self._idle: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self._processes: list[Any] = []
        self._starting = threading.Lock()
        self._closed = False

    def execute(self, run: "Run", on_progress: OnProgress) -> dict[str, Any]:
        for _ in range(2):  # a worker may be killed through no fault of its run
            process, pipe = self._worker()
            try:
                pipe.send(cloudpickle.dumps(run))
                while isinstance(message := pipe.recv(), float):
                    on_progress(message)
            except (EOFError, ConnectionError):
                continue
            self._idle.put((process, pipe))
            return _record(message)
        if self._closed:
            raise StoppedError
        process.join()
        raise RunError(f"Its process died twice, with exit code {process.exitcode}. Is memory short?")

    def close(self) -> None:
        with self._starting:
            self._closed = True
        idle = [self._idle.get() for _ in range(self._idle.qsize())]
        for _, pipe in idle:
            pipe.close()  # these may tidy up and leave by themselves
        for process, _ in idle:
            process.join(1)
        for process in self._processes:
            process.kill()

    def _worker(self) -> tuple[Any, Any]:
        with self._starting:
            if self._closed:
                raise StoppedError
            if not self._idle.empty():
                return self._idle.get()
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._processes.append(process)
            return process, ours


class DaskEngine:
    """A Dask cluster. Each task carries its settings and the user's modules, and returns its record."""

    def __init__(self, address: str, jobs: int | None) -> None:
        self._distributed = require("distributed", "cluster")
        try:
            self._client = self._distributed.Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise Location("--scheduler").error(f"found no Dask scheduler there: {error}.") from error
        if not self._client.nthreads():
            print("Waiting for a Dask worker to join.")
            self._client.wait_for_workers(1)
        self.jobs = jobs or len(self._client.nthreads())
        self._closed = False
        self._topic = f"sb3-mrm-{uuid.uuid4().hex}"
        self._listeners: dict[str, OnProgress] = {}
        self._client.subscribe_topic(self._topic, self._relay)

    def execute(self, run: "Run", on_progress: OnProgress) -> dict[str, Any]:
        key = f"run-{uuid.uuid4().hex}"
        self._listeners[key] = on_progress
        try:
            task = (cloudpickle.dumps(run), pickle.dumps(run.sources), self._topic, key)
            message = self._client.submit(_on_cluster, *task, key=key).result()
        except (Exception, CancelledError) as error:
            if self._closed:
                raise StoppedError from error
            raise RunError(f"{type(error).__name__}: {error}") from error
        finally:
            del self._listeners[key]
        return _record(message)

    def close(self) -> None:
        self._closed = True
        self._client.close()

    def _relay(self, event: tuple[float, tuple[str, float]]) -> None:
        _, (key, done) = event
        if listener := self._listeners.get(key):
            listener(done)


Engine = LocalEngine | DaskEngine


@contextmanager
def open_engine(scheduler: str | None, jobs: int | None) -> Iterator[tuple[Engine, ThreadPoolExecutor]]:
    """An engine, and a thread for each of its jobs. Leaving the block stops whatever still runs."""
    engine = LocalEngine(jobs or 1) if scheduler is None else DaskEngine(scheduler, jobs)
    threads = ThreadPoolExecutor(engine.jobs)
    try:
        yield engine, threads
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        engine.close()
        threads.shutdown()


def _record(message: dict[str, Any] | str) -> dict[str, Any]:
    if isinstance(message, str):
        raise RunError(message)
    return message


def _execute(pickled_run: bytes, on_progress: OnProgress) -> dict[str, Any] | str:
    try:
        return pickle.loads(pickled_run)(on_progress)
    except (Exception, SystemExit):
        return traceback.format_exc()
    finally:
        gc.collect()  # a model and its callbacks refer to each other, and hold the buffer


def _serve(pipe: Any) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C stops
    threading.Thread(target=end_with_parent, daemon=True).start()
    gc.freeze()  # so that collecting skips the libraries' objects
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(_execute(pipe.recv(), pipe.send))


# Runs share their process's random generators, so a worker with several threads takes one at a time.
_ONE_RUN = threading.Lock()


def _on_cluster(pickled_run: bytes, pickled_sources: bytes, topic: str, key: str) -> dict[str, Any] | str:
    worker = require("distributed", "cluster").get_worker()
    with _ONE_RUN:
        user_code.install(pickle.loads(pickled_sources))
        return _execute(pickled_run, lambda done: worker.log_event(topic, (key, done)))
