"""Atari's usual preprocessing, for the installed blocks that lack it or would skip frames twice."""

import gymnasium as gym

from sb3_mrm.errors import Location
from sb3_mrm.zoo.blocks import Block

_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
_STACKED_FRAMES = 4


def preprocessed(block: Block) -> Block:
    changes: dict[str, object] = {}
    if "env_wrapper" not in block.values:
        changes["env_wrapper"] = [_WRAPPER]
        if block.algo != "recurrent_ddqn":  # which remembers earlier frames itself
            changes["frame_stack"] = _STACKED_FRAMES
    # Ids such as ALE/Pong-v5 skip frames themselves, which would make a step 16 frames long.
    if gym.spec(block.env).kwargs.get("frameskip") != 1:
        changes["env_kwargs"] = {"frameskip": 1} | (block.values.get("env_kwargs") or {})
    return block.override(changes, Location("Atari's preprocessing"))
