"""Runs on a Dask cluster. Each task carries its settings and the user's modules, and returns its record."""

import pickle
import threading
import uuid

from sb3_mrm.errors import Location
from sb3_mrm.extras import require
from sb3_mrm.study.folder import Record
from sb3_mrm.study.run import user_code
from sb3_mrm.study.run.engines import Engine, StoppedError, attempt

# Runs share their process's random generators, so a worker with several threads takes one at a time.
_ONE_RUN = threading.Lock()


class DaskEngine(Engine):
    def __init__(self, address: str, jobs: int | None) -> None:
        try:
            self._client = require("distributed", "cluster").Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise Location("--scheduler").error(f"found no Dask scheduler there: {error}.") from error
        if not self._client.nthreads():
            print("Waiting for a Dask worker to join.")
            self._client.wait_for_workers(1)
        super().__init__(jobs or len(self._client.nthreads()))
        self._topic = f"sb3-mrm-{uuid.uuid4().hex}"
        self._client.subscribe_topic(self._topic, lambda event: self._relay(*event[1]))

    def _outcome(self, pickled_run: bytes, sources: dict[str, bytes], key: str) -> Record | str:
        task = pickled_run, pickle.dumps(sources), self._topic, key
        return self._client.submit(_attempt_there, *task, key=key).result()

    def _stop(self) -> None:
        self._client.close()


def _attempt_there(pickled_run: bytes, pickled_sources: bytes, topic: str, key: str) -> Record | str:
    worker = require("distributed", "cluster").get_worker()

    def on_progress(done: float) -> None:
        # Dask only marks a running task whose client has gone, by Ctrl-C or by a kill.
        if worker.state.tasks[key].state == "cancelled":
            raise StoppedError
        worker.log_event(topic, (key, done))

    with _ONE_RUN:
        user_code.install(pickle.loads(pickled_sources))
        return attempt(pickled_run, on_progress)
