"""``train -optimize`` and ``--trial-id``: the Zoo's search, with quotas among its settings."""

import secrets
from contextlib import closing
from copy import copy
from pathlib import Path
from typing import Any

import optuna
from rl_zoo3 import ALGOS
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_mrm.errors import Location
from sb3_mrm.zoo.blocks import Block
from sb3_mrm.zoo.manager import BlockManager
from sb3_mrm.zoo.patches import overriding, patch
from sb3_mrm.zoo.search import open_database, open_journal, suggest_quotas, surviving_a_lost_trial
from sb3_mrm.zoo.search_space import Space


class OptimizingManager(BlockManager):
    algorithm: type[BaseAlgorithm]

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        env = super().create_envs(n_envs, eval_env, no_log)
        if self.optimize_hyperparameters and not eval_env:
            env.action_space.seed(self.seed)  # as a model with a seed would
        return env

    def hyperparameters_optimization(self) -> None:
        labels = self.partitions.labels if self.partitions else ()
        self._space = Space(labels if labels[1:] else (), ["hyperparams"])
        create_study = optuna.create_study

        def create_in_our_storage(storage: Any, **kwargs: Any) -> optuna.Study:
            if isinstance(storage, str):
                storage = open_database(storage)
            elif self.storage is not None:
                storage = open_journal(Path(self.storage), shared=True)
            study = create_study(storage=storage, **kwargs)
            self.study_name = study.study_name
            return study

        HYPERPARAMS_SAMPLER.setdefault(self.algo, self._space.zoo_sampler(self.algo))
        with (
            overriding(ALGOS, {self.algo: self.algorithm}),
            overriding(HYPERPARAMS_SAMPLER, {self.algo: lambda *_: {}}),  # the trial's block has it all
            patch(create_study=create_in_our_storage),
        ):
            while True:
                self._begun: list[int] = []
                with surviving_a_lost_trial():
                    return super().hyperparameters_optimization()
                self.n_trials -= len(self._begun) - 1

    def objective(self, trial: optuna.Trial) -> float:
        self._begun.append(trial.number)
        manager = copy(self)  # trials may run in threads
        manager._take_block(self._space.block_of(trial, self.block))
        if self._space.labels:
            trial.set_user_attr("quotas", suggest_quotas(trial, self._space.labels))
        set_random_seed(self.seed)  # the Zoo passes its trials' models no seed
        return BlockManager.objective(manager, trial)

    def _take_block(self, block: Block) -> None:
        """Prepare a block's settings as the Zoo's ``setup_experiment`` does, without its folder and model."""
        verbose, self.verbose, self.block, self.normalize_kwargs = self.verbose, 0, block, {}
        typed, saved = BlockManager.read_hyperparameters(self)
        settings, *_ = self._preprocess_hyperparams(typed)
        with closing(self.create_envs(1, no_log=True)) as env:
            self._hyperparams = self._preprocess_action_noise(settings, saved, env)
        self.verbose = verbose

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
        try:
            return Space(labels, ["hyperparams"]).block_of(optuna.trial.FixedTrial(params), block)
        except ValueError as error:
            raise location.error(f"this trial does not fit the block: {error}") from error
