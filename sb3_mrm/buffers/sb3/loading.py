"""Gives a saved buffer the size and the envs of the model that loads it. SB3 would keep the saved ones."""

import warnings
from typing import Any

from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_mrm.buffers.sb3.fit import check_fit
from sb3_mrm.buffers.sb3.rows import steps_of

_STORAGE_SETTINGS = ("compression", "storage_dir")
_RESIZABLE = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def carry_over(saved: Any, model: OffPolicyAlgorithm) -> None:
    """Rebuild one of our buffers, which ``model`` is in the middle of loading, if the two differ."""
    own: Any = model.replay_buffer
    rows, n_envs = _dimensions(own, model)
    wanted = {"buffer_size": rows * n_envs, "n_envs": n_envs}
    given = model.replay_buffer_kwargs
    wanted |= {name: getattr(own, name) for name in _STORAGE_SETTINGS if name in given and hasattr(own, name)}
    found = {name: getattr(saved, name) for name in wanted} | {
        "buffer_size": saved.buffer_size * saved.n_envs
    }
    if changes := _differing(wanted, found):
        check_fit(saved, model)
        stored = saved.size() * saved.n_envs
        saved._rebuild(**changes)
        _warn_if_smaller(stored, saved)


def fitted(saved: ReplayBuffer, model: OffPolicyAlgorithm, replaces: ReplayBuffer | None) -> ReplayBuffer:
    """A buffer that has been loaded, checked and with the model's size. Ours have that by now."""
    check_fit(saved, model, replaces)
    rows, n_envs = _dimensions(replaces, model)
    found = {"buffer_size": saved.buffer_size * saved.n_envs, "n_envs": saved.n_envs}
    changes = _differing({"buffer_size": rows * n_envs, "n_envs": n_envs}, found)
    if not changes:
        return saved
    if "n_envs" in changes or type(saved) not in _RESIZABLE:
        differences = " and ".join(f"{name} {found[name]}, not {value}" for name, value in changes.items())
        raise ValueError(
            f"The saved buffer has {differences} as the model has, and a {type(saved).__name__} cannot be "
            "carried over to that. Give the model the saved buffer's."
        )
    options: dict[str, Any] = {"optimize_memory_usage": saved.optimize_memory_usage, "n_envs": n_envs}
    if isinstance(saved, NStepReplayBuffer):
        options |= {"n_steps": saved.n_steps, "gamma": saved.gamma}
    resized = type(saved)(
        *(rows * n_envs, saved.observation_space, saved.action_space, saved.device),
        handle_timeout_termination=saved.handle_timeout_termination,
        **options,
    )
    for step in steps_of(saved):
        resized.add(*step)
    _warn_if_smaller(saved.size() * n_envs, resized)
    return resized


def _dimensions(own: ReplayBuffer | None, model: OffPolicyAlgorithm) -> tuple[int, int]:
    """The rows and the envs of the model's own buffer, or of the one that it would build."""
    if own is None:
        return max(model.buffer_size // model.n_envs, 1), model.n_envs
    return own.buffer_size, own.n_envs


def _differing(wanted: dict[str, Any], found: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in wanted.items() if found[name] != value}


def _warn_if_smaller(stored: int, buffer: ReplayBuffer) -> None:
    if stored > (room := buffer.buffer_size * buffer.n_envs):
        warnings.warn(
            f"The saved buffer holds {stored:,} transitions, but the model's has room for {room:,}.",
            stacklevel=1,
        )
