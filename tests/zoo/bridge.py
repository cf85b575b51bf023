"""A user's own env and rules. Tests copy this file into the folder that they run the command in."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Bridge(gym.Env):
    """Cross five planks. Action 1 walks on, and may slip off; action 0 waits. Each plank earns ``pay``."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, pay=1.0, noise=0.0, render_mode=None):
        self.pay, self.noise, self.render_mode = pay, noise, render_mode
        self.observation_space = gym.spaces.Box(0, 5, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.plank = (options or {}).get("plank", 0)
        _obey_orders(seed)
        return np.array([self.plank], np.float32), {}

    def step(self, action):
        slipped = bool(action and self.np_random.random() < 0.1)
        self.plank += int(action)
        crossed = self.plank == 5 and not slipped
        reward = self.pay * action + self.noise * self.np_random.normal()
        return np.array([self.plank], np.float32), reward, slipped or crossed, False, {"is_success": crossed}

    def render(self):
        frame = np.zeros((16, 96, 3), np.uint8)
        frame[:, 16 * self.plank : 16 * self.plank + 16] = 255
        return frame


def _obey_orders(seed):
    """A test can make the run with some seed hang once, or crash its process every time."""
    orders = Path(os.environ.get("BRIDGE_ORDERS", "."))
    if (orders / f"crash-{seed}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    if (order := orders / f"hang-{seed}").exists():
        order.write_text(str(os.getpid()))
        order.rename(orders / "hanging")
        time.sleep(120)


def fell(t):
    return "fall" if t.terminated and not t.info["is_success"] else "other"


def ended(t):
    return bool(t.terminated)


def broken(t):
    raise KeyError("no such plank")


if "Bridge-v0" not in gym.registry:
    gym.register("Bridge-v0", "bridge:Bridge", max_episode_steps=10, reward_threshold=3.0)
