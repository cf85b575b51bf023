"""Adds steps that come from elsewhere than the envs, beside the envs' own open windows."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from itertools import repeat
from operator import itemgetter
from typing import Any, NoReturn

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_mrm.buffers.batches import map_observations
from sb3_mrm.buffers.data.blocks import add_at_once, can_add_at_once
from sb3_mrm.buffers.data.episode import Episode
from sb3_mrm.buffers.engine import Engine, Label, StepArguments
from sb3_mrm.buffers.records import TERMINATED
from sb3_mrm.buffers.sb3.rows import steps_of
from sb3_mrm.buffers.steps import StepReader
from sb3_mrm.buffers.windows import Windows
from sb3_mrm.masks import NEXT_MASK
from sb3_mrm.rules import Arrivals
from sb3_mrm.rules.env_view import ORIGINAL_LAST_OBS

Extras = Mapping[str, np.ndarray]  # By column, a row for each step of an episode.
# Episodes that ran side by side take turns of a block each, so that the rows stay near their time order.
_BLOCK_ROWS, _BLOCK_BYTES = 256, 1 << 20  # At most.
_TIME_OUT = "TimeLimit.truncated"


class MissingInfoError(LookupError):
    pass


class _NoInfo(dict[str, Any]):
    """Keeps a rule from taking an info that was not stored for one that was empty."""

    def __missing__(self, key: str) -> NoReturn:
        raise MissingInfoError(f"these steps have no info[{key!r}]: give each episode its 'infos'")

    def __contains__(self, key: Any) -> bool:
        return key != ORIGINAL_LAST_OBS and (super().__contains__(key) or self.__missing__(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]


def ask_rule_first(engine: Engine, dry_run: Engine, pour: Callable[[Engine, Label], None]) -> None:
    """Pour whole or not at all. The rule runs on ``dry_run``, a tiny engine with the same settings."""
    labeller, answers = engine.labeller.with_state(engine.labeller.state()), list[int]()

    def ask(arrivals: Arrivals, positions: np.ndarray) -> None:
        labeller.label(arrivals, positions)
        answers.extend(positions[: arrivals.count].tolist())

    pour(dry_run, ask)
    pour(engine, _in_order(np.array(answers)))
    engine.labeller = labeller


def pour_rows(source: ReplayBuffer, engine: Engine, label: Label) -> None:
    """The rows of one of SB3's buffers."""
    steps_at_once = math.ceil(_block_rows(engine) / source.n_envs)
    windows = engine.new_windows(source.n_envs, steps_at_once)
    try:
        for steps in steps_of(source, steps_at_once):
            _add(engine, windows, _read(engine, steps), label)
        engine.close_windows(windows, label)
    finally:
        windows.release_ids()


def pour_episodes(
    episodes: Sequence[Episode], extras: Sequence[Extras], engine: Engine, label: Label
) -> None:
    """``label`` is asked only about the episodes that bring no partitions."""
    idle, running = list[Windows](), dict[int, Windows]()
    turn, stride = _block_rows(engine), engine.layout.stride
    # A window gets the partition of its first step.
    labels = [label if each.partitions is None else _in_order(each.partitions[::stride]) for each in episodes]
    try:
        for index, start in _turns(episodes, turn):
            episode = episodes[index]
            if index not in running:
                running[index] = idle.pop() if idle else engine.new_windows(1, math.ceil(turn / stride))
            windows = running[index]
            windows.holds_env_actions, windows.positions[:] = not episode.is_scaled, 0
            block = _read_turn(engine, episode, extras[index], slice(start, start + turn))
            _add(engine, windows, block, labels[index], episode.is_demonstration)
            if start + turn >= len(episode.rewards):
                idle.append(running.pop(index))
    finally:
        for windows in (*idle, *running.values()):
            windows.release_ids()


def _add(
    engine: Engine, windows: Windows, block: StepReader, label: Label, is_demonstrated: bool = False
) -> None:
    """``block`` has a row for each env of ``windows`` at each of its steps."""
    own_reader, windows.reader = windows.reader, copy(block)
    if can_add_at_once(engine, block):
        add_at_once(engine, windows, label, is_demonstrated)
    else:
        n_envs = len(windows.arrays.cursors)
        for start in range(0, len(block.obs), n_envs):
            windows.reader.show(block, slice(start, start + n_envs))
            engine.add_read(windows, label, is_demonstrated)
    windows.reader = own_reader  # Or each episode that waits for its turn would keep a block in memory.


def _block_rows(engine: Engine) -> int:
    return max(min(_BLOCK_ROWS, _BLOCK_BYTES // max(engine.pool.row_bytes, 1)), 1)


def _turns(episodes: Sequence[Episode], steps: int) -> list[tuple[int, int]]:
    turns = [
        (index, start) for index, each in enumerate(episodes) for start in range(0, len(each.rewards), steps)
    ]
    return sorted(turns, key=lambda turn: 0 if (times := episodes[turn[0]].times) is None else times[turn[1]])


def _read(engine: Engine, steps: StepArguments) -> StepReader:
    """Read the arguments of ``add`` for many steps, as if each row were another env's."""
    _, _, actions, *_ = steps
    block = StepReader(len(actions), engine.pool.fields, engine.columns, engine.mask_size)
    block.read(*steps)
    return block


def _read_turn(engine: Engine, episode: Episode, extras: Extras, rows: slice) -> StepReader:
    observations = episode.observations(slice(rows.start, rows.stop + 1))
    obs, next_obs = (map_observations(itemgetter(part), observations) for part in (slice(-1), slice(1, None)))
    rewards = episode.rewards[rows]
    dones = rows.start + np.arange(len(rewards)) == len(episode.rewards) - 1
    if episode.infos is None:
        infos: list[dict[str, Any]] = list(map(_NoInfo, repeat({_TIME_OUT: False}, len(rewards))))
    else:
        infos = [{**info, _TIME_OUT: False} for info in episode.infos[rows]]
    infos[-1][_TIME_OUT] = dones.item(-1) and episode.ending != TERMINATED
    if episode.masks is not None:
        for info, mask in zip(infos, episode.masks[rows], strict=True):
            info[NEXT_MASK] = mask
    columns = {name: values[rows] for name, values in extras.items()}
    block = _read(engine, (obs, next_obs, episode.actions[rows], rewards, dones, infos, None, columns))
    block.step.endings[-1] = episode.ending
    return block


def _in_order(partitions: np.ndarray) -> Label:
    """Gives these partitions to the windows as they close."""

    def label(arrivals: Arrivals, positions: np.ndarray) -> None:
        nonlocal partitions
        positions[: arrivals.count], partitions = partitions[: arrivals.count], partitions[arrivals.count :]

    return label
