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
from rl_zoo3 import ALGOS
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.utils import LinearSchedule, set_random_seed
from stable_baselines3.common.vec_env import VecEnv

import sb3_mrm
from sb3_mrm.zoo import ALGORITHM_CLASSES
from sb3_mrm.zoo.blocks import Block, find_block
from sb3_mrm.zoo.errors import Place
from sb3_mrm.zoo.manager import BlockManager
from sb3_mrm.zoo.search import label_text, open_database, suggest_quotas

# Whose search space an algorithm without one borrows.
_SEARCHED_LIKE = dict.fromkeys(ALGORITHM_CLASSES, "dqn") | {"crossq": "sac"}


class TrainingManager(BlockManager):
    """Takes the place of ``ExperimentManager`` in the Zoo's ``train`` script."""

    interrupted = False

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        is_new, built = not os.path.exists(self.save_path), None
        try:
            built = super().setup_experiment()
            return built
        finally:
            if (
                is_new and built is None
            ):  # enjoy would take a failure's or a search's folder for the latest run
                shutil.rmtree(self.save_path, ignore_errors=True)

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

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        env = super().create_envs(n_envs, eval_env, no_log)
        if self.optimize_hyperparameters and not eval_env:
            env.action_space.seed(self.seed)  # as a model with a seed would
        return env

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
        if self.block.values.get("replay_buffer_class", "") is None:  # or the saved model's would stay
            hyperparams = {"replay_buffer_class": None, "replay_buffer_kwargs": {}} | hyperparams
        # The block's own buffer is kept for now, to compare the saved one with.
        with patch.object(ALGOS[self.algo], "load_replay_buffer", create=True):
            model: Any = super()._load_pretrained_agent(hyperparams, env)
        if hasattr(model, "replay_buffer"):
            self._load_buffer(model)
        restarts = "exploration_initial_eps" in map(str.lower, self.custom_hyperparams or ())
        if hasattr(model, "exploration_schedule") and model.num_timesteps and not restarts:
            model.exploration_schedule = LinearSchedule(
                model.exploration_rate, model.exploration_final_eps, model.exploration_fraction
            )
        return model

    def _load_buffer(self, model: Any) -> None:
        """Load the saved buffer with the block's quotas. Its other settings are fixed, and so must agree."""
        agent = Path(self.trained_agent)
        names = [re.sub(r"_(\d+_steps)\.zip$", r"_replay_buffer_\1.pkl", agent.name), "replay_buffer.pkl"]
        paths = [path for path in map(agent.with_name, names) if path != agent and path.exists()]
        if not paths:
            return
        print(f"Replay buffer: {paths[0]}")
        place, wanted = self.block.place_of("replay_buffer_kwargs"), model.replay_buffer
        advice = "Use the settings that it was saved with, or move its .pkl file away."
        try:
            model.load_replay_buffer(paths[0], truncate_last_traj=self.truncate_last_trajectory)
        except ValueError as error:
            raise place.error(f"cannot load {paths[0]}: {error}") from error
        saved = _fixed_settings(model.replay_buffer)
        for key, value in _fixed_settings(wanted).items():
            if saved[key] != value:
                raise place.error(f"the saved buffer has {key} {saved[key]}, not {value}. {advice}")
        if self.partitions is not None:
            model.replay_buffer.set_quotas(wanted.quotas)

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


def _fixed_settings(buffer: Any) -> dict[str, Any]:
    """What a buffer cannot change once it is filled, starting with its class."""
    settings: dict[str, Any] = {"the class": type(buffer).__name__}
    if isinstance(buffer, sb3_mrm.PartitionedReplayBuffer):
        settings["the rule"] = buffer.rule if isinstance(buffer.rule, str) else "given as a function"
        settings |= {"labels": set(buffer.labels), "buffer_size": buffer.buffer_size * buffer.n_envs}
        keys = ("capacities", "n_steps", "alpha", "beta_steps", "priority_offset", "bias_correction")
        settings |= {key: getattr(buffer, key) for key in keys}
        settings["gamma"] = buffer.gamma if buffer.n_steps > 1 else None
    return settings
