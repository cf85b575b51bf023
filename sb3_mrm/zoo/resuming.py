"""What ``train -i`` loads beside the model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.her import HerReplayBuffer

from sb3_mrm.buffers import PartitionedReplayBuffer
from sb3_mrm.buffers.sb3.fit import check_fit
from sb3_mrm.buffers.sb3.loading import fitted
from sb3_mrm.errors import Location
from sb3_mrm.files import DamagedFileError, reading
from sb3_mrm.zoo.blocks import Block
from sb3_mrm.zoo.checkpoints import beside_checkpoint

_ADVICE = "Keep the setting, or move that file away to start with an empty buffer."


def saved_block(algo: str, env: str, config: Path) -> Block:
    """The block that a run was trained with, from the ``config.yml`` that the Zoo wrote."""
    location = Location(str(config))
    with suppress(yaml.YAMLError):
        if values := yaml.unsafe_load(config.read_bytes()):  # as the Zoo does; it holds Python objects
            return Block(algo, env).override(values, location)
    raise location.error("cannot read the run's settings; pass them with -conf.")


def load_buffer(
    model: OffPolicyAlgorithm, agent: Path, truncate_last_trajectory: bool, location: Location
) -> None:
    """Load the saved buffer with the model's quotas, goals, size and envs. Its other settings must agree."""
    path = beside_checkpoint(agent, "replay_buffer") or agent.with_name("replay_buffer.pkl")
    if not path.exists():
        print(f"The replay buffer starts empty: {agent.name} has none beside it.")
        return
    print(f"Replay buffer: {path}")
    wanted = model.replay_buffer
    try:
        with reading(path):
            model.load_replay_buffer(path, truncate_last_traj=truncate_last_trajectory)
        assert model.replay_buffer is not None
        model.replay_buffer = fitted(model.replay_buffer, model, replaces=wanted)
        check_fit(model.replay_buffer, model, replaces=wanted, exact=True)
        _check_demonstrations(model.replay_buffer, wanted)
    except DamagedFileError:
        raise
    except ValueError as error:
        raise location.error(f"cannot load {path}. {str(error).rstrip('.')}. {_ADVICE}") from error
    if isinstance(wanted, PartitionedReplayBuffer) and isinstance(model.replay_buffer, type(wanted)):
        model.replay_buffer.set_quotas(wanted.quotas)
    if isinstance(wanted, HerReplayBuffer):
        for name in ("n_sampled_goal", "her_ratio", "goal_selection_strategy"):
            setattr(model.replay_buffer, name, getattr(wanted, name))


def _check_demonstrations(saved: Any, wanted: Any) -> None:
    """The saved buffer holds them, so their file may be gone, but it may not have changed unnoticed."""
    is_given = isinstance(wanted, PartitionedReplayBuffer) and wanted._demonstrations()
    if is_given and (saved._demonstrations_only_in(wanted) or wanted._demonstrations_only_in(saved)):
        raise ValueError("The saved buffer has other demonstrations.")
