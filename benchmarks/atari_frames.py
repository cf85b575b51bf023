"""Atari games under SB3's usual preprocessing, recorded once and kept in ``~/.cache/sb3-mrm``."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ale_py
import gymnasium as gym
import lz4.frame
import numpy as np
from stable_baselines3.common.atari_wrappers import AtariWrapper

from sb3_mrm.files import replacing

GAMES = "Pong", "Breakout", "Seaquest", "MsPacman", "Enduro"
CACHE = Path.home() / ".cache" / "sb3-mrm"
# Where a game keeps its spare lives in the console's memory, and how many to keep there.
LIVES = {"Seaquest": (59, 3), "MsPacman": (123, 2)}

gym.register_envs(ale_py)


class Recording(NamedTuple):
    frames: np.ndarray  # Three of zeros come before each episode, as VecFrameStack pads.
    steps: np.ndarray  # Rows of the first frame of ``obs``, the action, reward and done.

    def replay(self) -> Iterator[tuple[Any, ...]]:
        """The arguments of ``add``."""
        for at, action, reward, done in self.steps:
            obs, next_obs = self.frames[None, at : at + 4], self.frames[None, at + 1 : at + 5]
            yield obs, next_obs, np.array([action]), np.float32([reward]), np.array([done], bool), [{}]


def scripted(game: str, ale: Any, held: int, random: np.random.Generator) -> int:
    """Follow the ball, drive at full speed, or roam with lives that seldom run out."""
    memory = ale.getRAM().astype(int)
    if game in ("Pong", "Breakout"):
        gap = memory[51] - memory[54] + 6 if game == "Pong" else memory[99] - memory[72] - 6
        return 1 if abs(gap) < 7 else 2 if gap > 0 else 3
    if game in LIVES and ale.getEpisodeFrameNumber() < 40_000:
        ale.setRAM(*LIVES[game])
    choices = {"Enduro": [1, 1, 7, 8], "Seaquest": [1, 10, 11, 12, 13], "MsPacman": [1, 2, 3, 4]}[game]
    return int(random.choice(choices)) if random.random() < 1 / 8 else held


def record(game: str, policy: str, count: int) -> Recording:
    env, random = AtariWrapper(gym.make(f"{game}NoFrameskip-v4")), np.random.default_rng(0)
    env.reset(seed=0)
    frames, steps, action, done = [], [], 0, True
    for _ in range(count):
        if done:
            frames += [np.zeros((84, 84), np.uint8)] * 3 + [env.reset()[0][..., 0]]
        if policy == "random":
            action = int(random.integers(env.action_space.n))
        else:
            action = scripted(game, env.unwrapped.ale, action, random)
        frame, reward, terminated, truncated, _ = env.step(action)
        steps.append((len(frames) - 4, action, reward, done := terminated or truncated))
        frames.append(frame[..., 0])
    return Recording(np.stack(frames), np.array(steps, np.int64))


def recording(game: str, policy: str, count: int) -> Recording:
    path = CACHE / f"{game}-{policy}-{count}.lz4"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file, lz4.frame.open(file, "wb") as packed:
            frames, steps = record(game, policy, count)
            pickle.dump((frames.shape, steps), packed)
            packed.writelines(map(np.ndarray.tobytes, frames))
    with lz4.frame.open(path) as packed:
        shape, steps = pickle.load(packed)
        frames = np.empty(shape, np.uint8)
        for frame in frames:
            packed.readinto(frame.ravel())
    return Recording(frames, steps)
