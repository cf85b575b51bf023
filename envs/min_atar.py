"""MinAtar's games. Importing MinAtar loads seaborn, so this module is imported only to make one."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_mrm.extras import require

_BaseEnv: Any = require("minatar.gym", "tasks").BaseEnv
_PIXELS_PER_CELL = 32


class MinAtar(_BaseEnv):
    """MinAtar's own env, with episodes that a seed repeats and frames that a video can hold."""

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 20}  # noqa: RUF012

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        gym.Env.reset(self, seed=seed)
        if seed is not None:
            self.game.last_action = 0  # or a sticky action could repeat the previous episode's last
        return super().reset(seed=seed, options=options)

    def render(self) -> np.ndarray | None:
        frame = super().render()
        if self.render_mode != "rgb_array":
            return frame
        return (255 * frame).astype(np.uint8).repeat(_PIXELS_PER_CELL, 0).repeat(_PIXELS_PER_CELL, 1)
