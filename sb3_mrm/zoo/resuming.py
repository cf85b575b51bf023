"""What ``train -i`` loads beside the model."""

import re
from pathlib import Path
from typing import Any

import yaml

from sb3_mrm.buffers import PartitionedReplayBuffer
from sb3_mrm.dqn.replay import check_replacement
from sb3_mrm.files import DamagedFileError, reading
from sb3_mrm.zoo.blocks import Block
from sb3_mrm.zoo.errors import Place

_ADVICE = "Keep the setting, or move that file away to start with an empty buffer."


def saved_block(algo: str, env: str, config: Path) -> Block:
    """The block that a run was trained with, from the ``config.yml`` that the Zoo wrote."""
    place = Place(str(config))
    try:
        values = yaml.unsafe_load(config.read_bytes())  # as the Zoo does; it holds Python objects
    except yaml.YAMLError as error:
        raise place.error("cannot read the run's settings; pass them with -conf.") from error
    return Block(algo, env).override(values, place)


def beside_checkpoint(agent: Path, kind: str) -> Path | None:
    """The ``"replay_buffer"`` or ``"vecnormalize"`` file of a checkpoint, if ``agent`` is one and has it."""
    name, is_checkpoint = re.subn(r"_(\d+_steps)\.zip$", rf"_{kind}_\1.pkl", agent.name)
    return agent.with_name(name) if is_checkpoint and agent.with_name(name).exists() else None


def load_buffer(model: Any, agent: Path, truncate_last_trajectory: bool, place: Place) -> None:
    """Load the saved buffer with the model's quotas. Its other settings are fixed, and so must agree."""
    path = beside_checkpoint(agent, "replay_buffer") or agent.with_name("replay_buffer.pkl")
    if not path.exists():
        print("The replay buffer starts empty: the model was saved without --save-replay-buffer.")
        return
    print(f"Replay buffer: {path}")
    wanted = model.replay_buffer
    try:
        with reading(path):
            model.load_replay_buffer(path, truncate_last_traj=truncate_last_trajectory)
        saved = _fixed_settings(model.replay_buffer)
        for key, value in _fixed_settings(wanted).items():
            if saved[key] != value:
                raise ValueError(f"The saved buffer has {key} {saved[key]}, not {value}")
        if _rule_of(model.replay_buffer) != _rule_of(wanted):
            raise ValueError("The saved buffer has another rule")
        check_replacement(wanted, model.replay_buffer, model.gamma)
    except DamagedFileError:
        raise
    except ValueError as error:
        raise place.error(f"cannot load {path}. {str(error).rstrip('.')}. {_ADVICE}") from error
    if isinstance(wanted, PartitionedReplayBuffer):
        model.replay_buffer.set_quotas(wanted.quotas)
    # The loaded steps count as collected, or a trained agent would begin by acting at random.
    model.learning_starts = max(model.learning_starts - model.replay_buffer.size() * model.n_envs, 0)


def _fixed_settings(buffer: Any) -> dict[str, Any]:
    """What a buffer cannot change once it is filled, starting with its class."""
    settings = {
        "the class": type(buffer).__name__,
        "n_envs": buffer.n_envs,
        "buffer_size": buffer.buffer_size * buffer.n_envs,
        "handle_timeout_termination": buffer.handle_timeout_termination,
    }
    if isinstance(buffer, PartitionedReplayBuffer):
        settings |= {"labels": set(buffer.labels), "capacities": buffer.capacities}
        settings |= buffer._settings._asdict()
        del settings["gamma"]  # a buffer that has none takes the model's
    return settings


def _rule_of(buffer: Any) -> Any:
    """A rule's name, or what its code does: a loaded function never equals the one that was saved."""
    rule = getattr(buffer, "rule", None)
    if code := getattr(rule, "__code__", None):
        return code.co_code, code.co_names, [each for each in code.co_consts if type(each) is not type(code)]
    return rule if isinstance(rule, str) else type(rule).__name__
