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
    own, given = model.replay_buffer, model.replay_buffer_kwargs
    changes = _changed_dimensions(saved, model, own)
    if changes and _has_arrays_of_its_own(saved):
        raise _refusal(saved, changes)
    for name in _STORAGE_SETTINGS:
        if name in given and (wanted := getattr(own, name, given[name])) != getattr(saved, name):
            changes[name] = wanted
    if changes:
        check_fit(saved, model)
        stored = saved.size() * saved.n_envs
        saved._rebuild(**changes)
        _warn_if_smaller(stored, saved)


def fitted(saved: ReplayBuffer, model: OffPolicyAlgorithm, replaces: ReplayBuffer | None) -> ReplayBuffer:
    """A buffer that has been loaded, checked and with the model's size. Ours have that by now."""
    check_fit(saved, model, replaces)
    if not (changes := _changed_dimensions(saved, model, replaces)):
        return saved
    if "n_envs" in changes or type(saved) not in _RESIZABLE:
        raise _refusal(saved, changes)
    options: dict[str, Any] = {"optimize_memory_usage": saved.optimize_memory_usage, "n_envs": saved.n_envs}
    if isinstance(saved, NStepReplayBuffer):
        options |= {"n_steps": saved.n_steps, "gamma": saved.gamma}
    resized = type(saved)(
        *(changes["buffer_size"], saved.observation_space, saved.action_space, saved.device),
        handle_timeout_termination=saved.handle_timeout_termination,
        **options,
    )
    for step in steps_of(saved):
        resized.add(*step)
    _warn_if_smaller(saved.size() * saved.n_envs, resized)
    return resized


def _dimensions(buffer: ReplayBuffer) -> dict[str, int]:
    return {"buffer_size": buffer.buffer_size * buffer.n_envs, "n_envs": buffer.n_envs}


def _changed_dimensions(
    saved: ReplayBuffer, model: OffPolicyAlgorithm, own: ReplayBuffer | None
) -> dict[str, Any]:
    """Where the model's own buffer, or else the one that it would build, differs from the saved one."""
    if own is None:
        wanted = {
            "buffer_size": max(model.buffer_size // model.n_envs, 1) * model.n_envs,
            "n_envs": model.n_envs,
        }
    else:
        wanted = _dimensions(own)
    return {name: value for name, value in wanted.items() if value != _dimensions(saved)[name]}


def _has_arrays_of_its_own(saved: Any) -> bool:
    """Whether a subclass keeps something for each of SB3's rows, which a rebuild would leave behind."""
    added = (value for name, value in vars(saved).items() if name not in saved._own_attributes)
    return any(getattr(value, "shape", ())[:1] == (saved.buffer_size,) for value in added)


def _refusal(saved: ReplayBuffer, changes: dict[str, int]) -> ValueError:
    found = _dimensions(saved)
    differences = " and ".join(f"{name} {found[name]}, not {value}" for name, value in changes.items())
    return ValueError(
        f"The saved buffer has {differences} as the model has, and a {type(saved).__name__} cannot be "
        "carried over to that. Give the model the saved buffer's."
    )


def _warn_if_smaller(stored: int, buffer: ReplayBuffer) -> None:
    if stored > (room := buffer.buffer_size * buffer.n_envs):
        warnings.warn(
            f"The saved buffer holds {stored:,} transitions, but the model's has room for {room:,}.",
            stacklevel=1,
        )
