"""``train -optimize`` and ``--trial-id``: the Zoo's search, with quotas among its settings."""

import secrets
from copy import copy
from pathlib import Path
from typing import Any

import optuna
from rl_zoo3 import ALGOS
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_mrm.errors import Location
from sb3_mrm.zoo import ALGORITHM_CLASSES
from sb3_mrm.zoo.blocks import Block
from sb3_mrm.zoo.manager import BlockManager
from sb3_mrm.zoo.patches import overriding, patch
from sb3_mrm.zoo.search import label_text, open_database, open_journal, plain_write_errors, suggest_quotas

# Whose search space an algorithm without one borrows.
_SEARCHED_LIKE = dict.fromkeys(ALGORITHM_CLASSES, "dqn") | {"crossq": "sac"}
_HER_KEYS = {"n_sampled_goal", "goal_selection_strategy"}


class OptimizingManager(BlockManager):
    algorithm: type[BaseAlgorithm]

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        env = super().create_envs(n_envs, eval_env, no_log)
        if self.optimize_hyperparameters and not eval_env:
            env.action_space.seed(self.seed)  # as a model with a seed would
        return env

    def hyperparameters_optimization(self) -> None:
        self._zoo_sampler = HYPERPARAMS_SAMPLER[_SEARCHED_LIKE.get(self.algo, self.algo)]
        create_study = optuna.create_study

        def create_in_our_storage(storage: Any, **kwargs: Any) -> optuna.Study:
            if isinstance(storage, str):
                storage = open_database(storage)
            elif self.storage is not None:
                storage = open_journal(Path(self.storage), shared=True)
            return create_study(storage=storage, **kwargs)

        HYPERPARAMS_SAMPLER.setdefault(self.algo, self._zoo_sampler)
        with (
            overriding(ALGOS, {self.algo: self.algorithm}),
            overriding(HYPERPARAMS_SAMPLER, {self.algo: lambda trial, *_: self._trial_settings(trial)}),
            patch(create_study=create_in_our_storage),
            plain_write_errors(),
        ):
            super().hyperparameters_optimization()

    def objective(self, trial: optuna.Trial) -> float:
        manager = copy(self)  # trials may run in threads
        if gamma := self._trial_settings(trial).get("gamma"):  # the Zoo would normalize by the block's
            manager.normalize_kwargs = self.normalize_kwargs | {"gamma": gamma}
        set_random_seed(self.seed)  # the Zoo passes its trials' models no seed
        return BlockManager.objective(manager, trial)

    def _trial_settings(self, trial: optuna.Trial) -> dict[str, Any]:
        """The model's arguments in a trial. A trial answers alike each time that it is asked."""
        is_her, buffer_kwargs = self.block.buffer_class is HerReplayBuffer, self.block.buffer_kwargs
        her = {"using_her_replay_buffer": is_her, "her_kwargs": buffer_kwargs}
        sampled = self._zoo_sampler(trial, self.n_actions, self.n_envs, her)
        if "policy_kwargs" in sampled:
            sampled["policy_kwargs"] = self._hyperparams.get("policy_kwargs", {}) | sampled["policy_kwargs"]
        if "noise_type" in trial.params:  # a trial without noise would get the block's
            sampled.setdefault("action_noise", None)
        settings = self._hyperparams | sampled
        if self.partitions is not None and len(self.partitions.labels) > 1:
            quotas = suggest_quotas(trial, map(label_text, self.partitions.labels))
            trial.set_user_attr("quotas", quotas)
            by_label = dict(zip(self.partitions.labels, quotas.values(), strict=True))
            settings["replay_buffer_kwargs"] = buffer_kwargs | {"quotas": by_label}
        if "n_steps" in self.block.values:
            settings.setdefault("n_steps", self.block.values["n_steps"])
        return self.in_step_with_buffer(settings)

    def _create_sampler(self, sampler_method: str) -> optuna.samplers.BaseSampler:
        manager = copy(self)
        if self.storage:  # workers that share a storage and a seed would all draw the same trials
            manager.seed = secrets.randbits(32)
        return BlockManager._create_sampler(manager, sampler_method)

    def _with_trial(self, block: Block, number: int) -> Block:
        location = Location("--trial-id")
        if not (self.storage and self.study_name):
            raise location.error("pass --storage and --study-name too.")
        # Opening a database names the cause if it cannot be reached, and puts our driver in the URL.
        storage = self.storage if self.storage.endswith(".log") else open_database(self.storage).url
        try:
            params = self.load_trial(storage, self.study_name, number, convert=False)
        except (KeyError, IndexError) as error:
            raise location.error(f"found no trial {number} in a search named {self.study_name!r}.") from error
        labels = [name.removeprefix("quota/") for name in params if name.startswith("quota/")]
        in_buffer = {key: params.pop(key) for key in _HER_KEYS & params.keys()}
        if labels:
            in_buffer["quotas"] = suggest_quotas(optuna.trial.FixedTrial(params), labels)
        zoo_params = {name: value for name, value in params.items() if not name.startswith("quota/")}
        settings = HYPERPARAMS_CONVERTER[_SEARCHED_LIKE.get(self.algo, self.algo)](zoo_params)
        if "policy_kwargs" in settings:
            settings["policy_kwargs"] = (
                location.mapping(block.evaluated("policy_kwargs")) | settings["policy_kwargs"]
            )
        block = block.override(settings, location)
        return block.with_buffer_kwargs(**in_buffer) if in_buffer else block
