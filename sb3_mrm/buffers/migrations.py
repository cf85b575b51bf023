"""Brings the state of a buffer that an earlier release saved to today's format."""

import pickle
from typing import Any

import numpy as np

from sb3_mrm.buffers.records import FLAGS, IDS, LENGTH, NO_SECOND_OBS


def from_format_1(state: dict[str, Any]) -> None:
    windows, infos = state["engine"]["windows"], pickle.loads(state["engine"]["previous_infos"])
    windows["cursors"] = np.pad(windows["cursors"], [(0, 0), (0, 1)])
    windows["columns"] = np.concatenate([windows["actions"], windows["states"].view(np.uint8)], axis=2)
    windows["recent_infos"], windows["gymnasium"] = [infos], False
    queues = state["engine"]["queues"]
    queues.update(recency=queues["count"], leaves=[np.stack([each, each]) for each in queues["leaves"]])
    state["engine"]["priorities"] = 1.0, int(any((each != 1).any() for each in queues["leaves"]))


def widen_records(state: dict[str, Any]) -> None:
    """Add the statistics, each record's count of draws, and an n-step window's second observation."""
    queues, arguments = state["engine"]["queues"], state["arguments"]
    if "has_demonstrations" in state:
        return
    state.update(has_demonstrations=False, transposed=set())
    queues["noted"] = int(queues["arrivals"].sum())
    queues.update(share=queues["quotas"], recently_sampled=0, recent_errors=0, recent_error_count=0)
    for partition, records in enumerate(queues["records"]):
        if arguments["n_steps"] > 1 and arguments["sequence_length"] is None:
            records = np.insert(records, IDS + 2, records[:, IDS + 1], axis=1)
            records[records[:, LENGTH] > 1, FLAGS] |= NO_SECOND_OBS
        queues["records"][partition] = np.pad(records, [(0, 0), (0, 1)])
