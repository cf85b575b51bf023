"""How action masks are stored: a bit for each action, set if it is illegal, so that padding allows all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_mrm.buffers.records import EACH_STEP, LAST_STEP, Column
from sb3_mrm.masks import NEXT_MASK, checked_masks

AFTER_STEP, AFTER_WINDOW = MASK_COLUMNS = "mask_after_step", "mask_after_window"
KEY = "next_action_masks"  # In an episode and on a batch.


def mask_columns(action_space: spaces.Space, is_n_step_transition: bool) -> list[Column]:
    """An n-step transition bootstraps from its window's last mask, and ``episodes`` needs its first."""
    if not isinstance(action_space, spaces.Discrete):
        raise ValueError(f"action_masks=True needs Discrete actions, not {action_space}. Leave it out.")
    form = np.dtype(np.uint8), ((int(action_space.n) + 7) // 8,)
    columns = [Column(AFTER_STEP, *form, EACH_STEP), Column(AFTER_WINDOW, *form, LAST_STEP)]
    return columns if is_n_step_transition else columns[:1]


def packed_masks(infos: Sequence[dict[str, Any]], terminated: np.ndarray, n_actions: int) -> np.ndarray:
    """Those in one step's infos. Nothing is bootstrapped from a terminal state, so it needs none."""
    masks = np.ones((len(infos), n_actions), bool)
    going_on = np.flatnonzero(~terminated).tolist()
    if any(NEXT_MASK not in infos[env] for env in going_on):
        raise ValueError(
            f"A buffer with action_masks=True needs info[{NEXT_MASK!r}], the legal actions at next_obs. "
            "Add it to each step's info, or build the buffer without that setting."
        )
    given = [infos[env][NEXT_MASK] for env in going_on]
    try:
        masks[going_on] = checked_masks(given, n_actions, len(given))
    except ValueError:  # One by one is slower, but names the mask that is at fault.
        for env, mask in zip(going_on, given, strict=True):
            masks[env] = checked_masks(mask, n_actions, 1)
    return np.packbits(~masks, axis=1)


def unpacked_masks(stored: np.ndarray, n_actions: int) -> np.ndarray:
    return np.unpackbits(~stored, axis=-1, count=n_actions).view(bool)
