"""Fills the table in docs/compatibility.md by running every off-policy algorithm that is installed."""

import re
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
import sb3_contrib
import sbx
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer

PAGE = Path(__file__).parents[2] / "docs/compatibility.md"
ALGORITHMS = {
    f"{library.__name__}.{name}": found
    for library in (stable_baselines3, sb3_contrib, sbx)
    for name, found in vars(library).items()
    if isinstance(found, type) and issubclass(found, OffPolicyAlgorithm)
}
BATCH, BATCHES, STEPS = 8, 4, 40
QUARTER_FALLS = {"rule": "info:fell", "quotas": {True: 1, False: 3}}


@pytest.fixture(autouse=True, scope="module")
def quick_compiling():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


class Stumbles(gym.Env):
    """Each step pays 1, and every other one is a fall. An observation says whether the next one will be."""

    def __init__(self, is_dict, is_discrete):
        vector = spaces.Box(0, 1, (2,), np.float32)
        self.observation_space = spaces.Dict(falls=vector, other=vector) if is_dict else vector
        self.action_space = spaces.Discrete(2) if is_discrete else spaces.Box(-1, 1, (1,), np.float32)

    def observe(self):
        vector = np.array([self.time % 2, self.time / 100], np.float32)
        return dict.fromkeys(["falls", "other"], vector) if self.observation_space.shape is None else vector

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), 1.0, False, False, {"fell": self.time % 2 == 0}


class Watched(PartitionedReplayBuffer):
    discount_factor = 1

    def sample(self, batch_size, env=None):
        samples = super().sample(batch_size, env)
        self.samples = [*getattr(self, "samples", []), samples]
        return samples._replace(discounts=samples.discounts * self.discount_factor)


def build(algorithm, buffer=Watched, options=None, **keywords):
    is_dict = "MultiInputPolicy" in algorithm.policy_aliases
    return algorithm(
        "MultiInputPolicy" if is_dict else "MlpPolicy",
        Stumbles(is_dict, "DQN" in algorithm.__name__),
        replay_buffer_class=buffer,
        replay_buffer_kwargs={"gamma": 0.5, **keywords},
        policy_kwargs={"net_arch": [4]},
        **{"buffer_size": 100, "learning_starts": STEPS, "gamma": 0.5, "seed": 0, **(options or {})},
    )


def train(model, **keywords):
    """On a new buffer, in a model that has one already: JAX would compile another model anew."""
    spaces = model.observation_space, model.action_space
    model.replay_buffer = Watched(100, *spaces, device="cpu", gamma=0.5, **keywords)
    model.learn(STEPS).train(gradient_steps=BATCHES, batch_size=BATCH)
    return model.replay_buffer


def keeps_quotas(model):
    observations = [each.observations for each in train(model, **QUARTER_FALLS).samples]
    falls = np.concatenate(
        [(each["falls"] if isinstance(each, dict) else each)[:, 0] for each in observations]
    )
    return falls.reshape(BATCHES, BATCH).sum(axis=1).tolist() == [BATCH / 4] * BATCHES


def reports_errors(buffer):
    return all(stats["prioritized"] for stats in buffer.stats().values())


def priorities(algorithm):
    try:
        model = build(algorithm, alpha=0.6)
    except ValueError:
        return "refused"
    return reports_errors(train(model, alpha=0.6))


def uses_n_step_discounts(model):
    """Huge discounts show in the loss only if the algorithm reads them. They ruin the model."""
    buffer = train(model, rule="uniform", n_steps=3)
    assert all((each.discounts == 0.5**3).all() and (each.rewards == 1.75).all() for each in buffer.samples)
    buffer.discount_factor = 1e9
    model.train(gradient_steps=BATCHES, batch_size=BATCH)
    logged = model.logger.name_to_value
    return logged.get("train/critic_loss", logged.get("train/loss")) > 1e4


def table():
    rows = re.findall(r"^\| (Algorithm|`\w+\.\w+`) \|(.*)\|$", PAGE.read_text("utf-8"), re.MULTILINE)
    (_, titles), *rows = [(name.strip("`"), list(map(str.strip, cells.split("|")))) for name, cells in rows]
    return {name: dict(zip(titles, cells, strict=True)) for name, cells in rows}


def test_the_table_lists_every_off_policy_algorithm():
    assert table().keys() == ALGORITHMS.keys()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_table_says_what_an_algorithm_does(name):
    model = build(ALGORITHMS[name])
    found = {
        "Quotas in every batch": keeps_quotas(model),
        "Dict observations": isinstance(model.observation_space, spaces.Dict),
        "Priorities and weights": priorities(ALGORITHMS[name]),
        "The default buffer": "whole" if reports_errors(train(model)) else "without priorities",
        "n-step returns": uses_n_step_discounts(model),
    }
    words = {True: "yes", False: "no"}
    assert table()[name] == {title: words.get(cell, cell) for title, cell in found.items()}


@pytest.mark.parametrize(
    "keywords",
    [{"alpha": 0.6}, {"scheme": "lap"}, {"bias_correction": 1}, {"buffer": PrioritizedReplayBuffer}],
)
def test_sbx_refuses_weights_when_the_model_is_built(keywords):
    with pytest.raises(ValueError, match=r"SBX.*without scheme, alpha and bias_correction"):
        build(sbx.SAC, **keywords)


def test_sbx_refuses_an_n_steps_that_it_would_ignore():
    with pytest.raises(ValueError, match="n_steps 1, but the model has 3"):
        build(sbx.SAC, options={"n_steps": 3})


def test_sbx_never_draws_by_priorities_that_another_algorithm_stored(tmp_path):
    model, other = build(sbx.DQN), stable_baselines3.DQN("MlpPolicy", Stumbles(False, True), gamma=0.5)
    other.learning_starts = STEPS
    for name, keywords in {"asked_for": {"alpha": 0.6}, "default": {}}.items():
        train(other, **keywords).samples = []
        other.save_replay_buffer(tmp_path / name)
    with pytest.raises(ValueError, match="SBX"):
        model.load_replay_buffer(tmp_path / "asked_for")
    model.load_replay_buffer(tmp_path / "default")
    with pytest.warns(UserWarning, match="drops its priorities"):
        model.learn(1).train(gradient_steps=BATCHES, batch_size=BATCH)
    np.testing.assert_allclose(model.replay_buffer.draw(32).weights, 1, rtol=1e-6)
