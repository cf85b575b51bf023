"""Runs in processes on this machine. They are forked from a server that imports PyTorch once for all."""

import faulthandler
import gc
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import textwrap
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from loky.process_executor import ProcessPoolExecutor, TerminatedWorkerError

from sb3_mrm.study.folder import Record
from sb3_mrm.study.run.engines import Engine, StoppedError, attempt
from sb3_mrm.zoo.patches import overriding

_STOCK: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
_LONGEST_TEMP_PATH = 60  # the server's socket lies inside, and its path must fit into 104 bytes
_STARTING = threading.RLock()  # held while a worker starts
_progress_pipe: Any = None  # in a worker


def warm_up() -> None:
    """Start the server, so that it imports while this process does."""
    if os.name == "posix":
        from multiprocessing import forkserver

        # Not sb3_mrm, which the server would look for in the current folder first.
        forkserver.set_forkserver_preload(["rl_zoo3.exp_manager", "torch._dynamo", "numba"])
        is_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMP_PATH
        is_set = "OMP_NUM_THREADS" in os.environ
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        with overriding(vars(tempfile), {"tempdir": "/tmp"} if is_long else {}):
            forkserver.ensure_running()
        if not is_set:  # the caller's own training keeps its threads
            del os.environ["OMP_NUM_THREADS"]


class _Process(_STOCK.Process):
    def start(self) -> None:
        # Or the worker would run the user's script again. What a run needs of it travels with the run.
        with _STARTING, overriding(sys.modules, {"__main__": ModuleType("__main__")}):
            super().start()


class _Context(type(_STOCK)):  # type: ignore[misc]
    Process = _Process


class LocalEngine(Engine):
    """Each thread has a pool of one long-lived worker, so that one which dies takes no other run with it."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs)
        # loky renews a worker that has grown between runs, as one does that loads several tasks' libraries.
        warnings.filterwarnings("ignore", "A worker was restarted", UserWarning, "loky")
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._crashes = tempfile.TemporaryDirectory(prefix="sb3-mrm-")
        reader, self._writer = _STOCK.Pipe(duplex=False)
        threading.Thread(target=self._listen, args=(reader,), daemon=True).start()

    def _outcome(self, pickled_run: bytes, sources: dict[str, bytes], key: str) -> Record | str:
        thread = threading.get_ident()
        crash = Path(self._crashes.name, str(thread))
        for _ in range(2):  # a worker may be killed through no fault of its run
            try:
                with _STARTING:
                    if self._closed:
                        raise StoppedError
                    if thread not in self._pools:
                        crash.write_text("")
                        self._pools[thread] = ProcessPoolExecutor(
                            1,
                            context=_Context(),
                            initializer=_begin,
                            initargs=(self._writer, crash, dict(os.environ)),
                        )
                    future = self._pools[thread].submit(_attempt_here, pickled_run, key)
                return future.result()
            except TerminatedWorkerError as error:
                code = "".join(re.findall(r"\{(.*)\}", str(error)))  # as in SIGSEGV(-11)
                del self._pools[thread]
        advice = " Is memory short?" if "SIGKILL" in code else " What it printed is on the terminal."
        frames = textwrap.indent(crash.read_text(), "  ")
        return f"Its process died twice, with exit code {code}.{advice}\n{frames}"

    def _stop(self) -> None:
        with _STARTING:
            for pool in list(self._pools.values()):
                pool.shutdown(kill_workers=True)
        self._writer.close()
        self._crashes.cleanup()

    def _listen(self, reader: Any) -> None:
        with suppress(EOFError), reader:
            while True:
                self._relay(*reader.recv())


def _begin(progress_pipe: Any, crash: Path, environment: dict[str, str]) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    global _progress_pipe
    _progress_pipe = progress_pipe
    os.environ.update({"OMP_NUM_THREADS": "1"} | environment)  # the server's may be older
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C stops
    faulthandler.enable(crash.open("w"), all_threads=False)
    threading.Thread(target=end_with_parent, daemon=True).start()
    gc.freeze()  # so that collecting skips the libraries' objects


def _attempt_here(pickled_run: bytes, key: str) -> Record | str:
    return attempt(pickled_run, lambda done: _progress_pipe.send((key, done)))
