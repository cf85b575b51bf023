"""``train -optimize`` and ``--trial-id``: the Zoo's search, with quotas among its settings."""

import secrets
from pathlib import Path
from typing import Any
from unittest.mock import patch

import optuna
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_mrm.zoo import ALGORITHM_CLASSES
from sb3_mrm.zoo.blocks import Block
from sb3_mrm.zoo.errors import Place
from sb3_mrm.zoo.manager import BlockManager
from sb3_mrm.zoo.search import label_text, open_database, open_journal, plain_write_errors, suggest_quotas

# Whose search space an algorithm without one borrows.
_SEARCHED_LIKE = dict.fromkeys(ALGORITHM_CLASSES, "dqn") | {"crossq": "sac"}


class OptimizingManager(BlockManager):
    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        env = super().create_envs(n_envs, eval_env, no_log)
        if self.optimize_hyperparameters and not eval_env:
            env.action_space.seed(self.seed)  # as a model with a seed would
        return env

    def hyperparameters_optimization(self) -> None:
        zoo_sampler = HYPERPARAMS_SAMPLER[_SEARCHED_LIKE.get(self.algo, self.algo)]
        create_study = optuna.create_study

        def sample(trial: optuna.Trial, *args: Any) -> dict[str, Any]:
            set_random_seed(self.seed)  # the Zoo passes its trials' models no seed
            sampled = zoo_sampler(trial, *args)
            if "policy_kwargs" in sampled:
                sampled["policy_kwargs"] = (
                    self._hyperparams.get("policy_kwargs", {}) | sampled["policy_kwargs"]
                )
            trial_settings = self._hyperparams | sampled
            if self.partitions is not None and len(self.partitions.labels) > 1:
                quotas = suggest_quotas(trial, map(label_text, self.partitions.labels))
                trial.set_user_attr("quotas", quotas)
                by_label = dict(zip(self.partitions.labels, quotas.values(), strict=True))
                trial_settings["replay_buffer_kwargs"] = self.block.buffer_kwargs | {"quotas": by_label}
            if "n_steps" in self.block.values:
                trial_settings.setdefault("n_steps", self.block.values["n_steps"])
            return self.in_step_with_buffer(trial_settings)

        def create_in_our_storage(storage: Any, **kwargs: Any) -> optuna.Study:
            if isinstance(storage, str):
                storage = open_database(storage)
            elif self.storage is not None:
                storage = open_journal(Path(self.storage), shared=True)
            return create_study(storage=storage, **kwargs)

        with (
            patch.dict(HYPERPARAMS_SAMPLER, {self.algo: sample}),
            patch.object(optuna, "create_study", create_in_our_storage),
            plain_write_errors(),
        ):
            super().hyperparameters_optimization()

    def _create_sampler(self, sampler_method: str) -> optuna.samplers.BaseSampler:
        # Workers that share a storage and a seed would all draw the same trials.
        with patch.object(self, "seed", secrets.randbits(32) if self.storage else self.seed):
            return super()._create_sampler(sampler_method)

    def _with_trial(self, block: Block, number: int) -> Block:
        place = Place("--trial-id")
        if not (self.storage and self.study_name):
            raise place.error("pass --storage and --study-name too.")
        # Opening a database names the cause if it cannot be reached, and puts our driver in the URL.
        storage = self.storage if self.storage.endswith(".log") else open_database(self.storage).url
        try:
            params = self.load_trial(storage, self.study_name, number, convert=False)
        except (KeyError, IndexError) as error:
            raise place.error(f"found no trial {number} in a search named {self.study_name!r}.") from error
        labels = [name.removeprefix("quota/") for name in params if name.startswith("quota/")]
        zoo_params = {name: value for name, value in params.items() if not name.startswith("quota/")}
        settings = HYPERPARAMS_CONVERTER[_SEARCHED_LIKE.get(self.algo, self.algo)](zoo_params)
        if "policy_kwargs" in settings:
            settings["policy_kwargs"] = (block.evaluated("policy_kwargs") or {}) | settings["policy_kwargs"]
        block = block.override(settings, place)
        if labels:
            block = block.with_buffer_kwargs(quotas=suggest_quotas(optuna.trial.FixedTrial(params), labels))
        return block
