"""The experiment manager behind ``sb3-mrm train``: the Zoo's, with its traps closed."""

import os
import re
import secrets
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pprint import pprint
from typing import Any
from unittest.mock import patch

import optuna
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import VecEnv

import sb3_mrm
from sb3_mrm.zoo import ALGORITHM_CLASSES
from sb3_mrm.zoo.blocks import Block, find_block
from sb3_mrm.zoo.errors import Place
from sb3_mrm.zoo.manager import BlockManager
from sb3_mrm.zoo.search import open_database, suggest_quotas

# Whose search space an algorithm without one borrows.
_SEARCHED_LIKE = dict.fromkeys(ALGORITHM_CLASSES, "dqn") | {"crossq": "sac"}


class TrainingManager(BlockManager):
    """Takes the place of ``ExperimentManager`` in the Zoo's ``train`` script."""

    interrupted = False

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        is_new = not os.path.exists(self.save_path)
        try:
            return super().setup_experiment()
        except BaseException:
            if is_new:  # enjoy would take an empty folder for the latest run
                shutil.rmtree(self.save_path, ignore_errors=True)
            raise

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        block = find_block(self.algo, self.env_name.gym_id, self.args.conf_file)
        sources = dict.fromkeys(place.source for place in block.places.values())
        print(f"Loading hyperparameters from: {', '.join(sources)}")
        if self.trial_id is not None:
            block = self._with_trial(block, self.trial_id)
        block = block.override(self.custom_hyperparams, Place("--hyperparams"))
        if self.env_kwargs:
            block = block.override({"env_kwargs": self.env_kwargs}, Place("--env-kwargs"))
        if self.n_timesteps <= 0 and "n_timesteps" not in block.values:
            raise block.place_of("n_timesteps").error("missing; add it to the block, or pass -n.")
        self.block = block
        self.args.env_kwargs = block.values.get("env_kwargs")  # record_video looks only there
        pprint(block.values)
        return super().read_hyperparameters()

    def create_callbacks(self) -> None:
        super().create_callbacks()
        for callback in self.callbacks:
            if isinstance(callback, CheckpointCallback):
                callback.save_replay_buffer |= self.save_replay_buffer
        logs_partitions = any(isinstance(one, sb3_mrm.PartitionStatsCallback) for one in self.callbacks)
        if self.block.is_partitioned and not logs_partitions:
            self.callbacks.append(sb3_mrm.PartitionStatsCallback())

    def learn(self, model: BaseAlgorithm) -> None:
        def watched(learn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            del model.learn  # a checkpoint would pickle it
            try:
                learn(*args, **kwargs)
            except KeyboardInterrupt:
                self.interrupted = True

        model.learn = partial(watched, model.learn)  # type: ignore[method-assign, assignment]
        super().learn(model)

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        super().save_trained_model(model)
        if self.interrupted:
            print(f"The saved model has had {model.num_timesteps:,} of {self.n_timesteps:,} steps.")
            raise KeyboardInterrupt

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        model: Any = super()._load_pretrained_agent(hyperparams, env)
        checkpoint = re.fullmatch(r"(.*)_(\d+_steps)\.zip", self.trained_agent)
        if checkpoint and Path(path := f"{checkpoint[1]}_replay_buffer_{checkpoint[2]}.pkl").exists():
            print(f"Loading the checkpoint's replay buffer, {path}")
            model.load_replay_buffer(path, truncate_last_traj=self.truncate_last_trajectory)
        if self.partitions is not None:
            self._adopt_quotas(model.replay_buffer, model.gamma)
        return model

    def _adopt_quotas(self, buffer: Any, gamma: float) -> None:
        """Give a loaded buffer the block's quotas. Its other settings cannot change, and so must agree."""
        labels, capacities, kwargs = (
            self.partitions.labels,
            self.partitions.capacities,
            self.block.buffer_kwargs,
        )
        wanted = {"labels": labels, "n_steps": self.block.values.get("n_steps", 1)}
        wanted |= {"capacities": capacities and dict(zip(labels, capacities, strict=True))}
        wanted |= {key: kwargs.get(key, 0) for key in ("alpha", "bias_correction")}
        wanted |= {"gamma": gamma} if wanted["n_steps"] > 1 else {}
        for key, value in wanted.items():
            if (saved := getattr(buffer, key, None)) != value:
                raise self.block.place_of("replay_buffer_kwargs").error(
                    f"the saved buffer has {key} {saved}, not {value}. "
                    "Use the settings that it was saved with, or move its .pkl file away."
                )
        buffer.set_quotas(self.partitions.quotas)

    def hyperparameters_optimization(self) -> None:
        zoo_sampler = HYPERPARAMS_SAMPLER[_SEARCHED_LIKE.get(self.algo, self.algo)]
        create_study = optuna.create_study

        def sample(trial: optuna.Trial, *args: Any) -> dict[str, Any]:
            sampled = zoo_sampler(trial, *args)
            if "policy_kwargs" in sampled:
                sampled["policy_kwargs"] = (
                    self._hyperparams.get("policy_kwargs", {}) | sampled["policy_kwargs"]
                )
            trial_settings = self._hyperparams | sampled
            if self.partitions is not None and len(self.partitions.labels) > 1:
                quotas = suggest_quotas(trial, self.partitions.labels)
                trial.set_user_attr("quotas", quotas)
                trial_settings["replay_buffer_kwargs"] = self.block.buffer_kwargs | {"quotas": quotas}
            if "n_steps" in self.block.values:
                trial_settings.setdefault("n_steps", self.block.values["n_steps"])
            return self.in_step_with_buffer(trial_settings)

        def create_with_heartbeat(storage: Any, **kwargs: Any) -> optuna.Study:
            return create_study(
                storage=open_database(storage) if isinstance(storage, str) else storage, **kwargs
            )

        with (
            patch.dict(HYPERPARAMS_SAMPLER, {self.algo: sample}),
            patch.object(optuna, "create_study", create_with_heartbeat),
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
        try:
            params = self.load_trial(self.storage, self.study_name, number, convert=False)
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
