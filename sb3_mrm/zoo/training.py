"""The experiment manager behind ``sb3-mrm train``: the Zoo's, with its traps closed."""

import os
import secrets
import shutil
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pprint import pprint
from typing import Any
from unittest.mock import patch

import optuna
from rl_zoo3 import ALGOS
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import sb3_mrm
from sb3_mrm.dqn.settings import epsilon_schedule
from sb3_mrm.files import reading
from sb3_mrm.zoo import ALGORITHM_CLASSES, resuming
from sb3_mrm.zoo.blocks import Block, find_block
from sb3_mrm.zoo.errors import Place
from sb3_mrm.zoo.manager import BlockManager
from sb3_mrm.zoo.search import label_text, open_database, open_journal, plain_write_errors, suggest_quotas

# Whose search space an algorithm without one borrows.
_SEARCHED_LIKE = dict.fromkeys(ALGORITHM_CLASSES, "dqn") | {"crossq": "sac"}


class TrainingManager(BlockManager):
    """Takes the place of ``ExperimentManager`` in the Zoo's ``train`` script."""

    interrupted = False

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        if self.tensorboard_log and not self.optimize_hyperparameters and find_spec("tensorboard") is None:
            raise Place("--tensorboard-log").error("this needs TensorBoard. Run: pip install tensorboard")
        is_new, built = not os.path.exists(self.save_path), None
        try:
            built = super().setup_experiment()
            return built
        finally:
            # enjoy would take a failure's or a search's folder for the latest run.
            if is_new and built is None:
                shutil.rmtree(self.save_path, ignore_errors=True)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        env, conf = self.env_name.gym_id, self.args.conf_file
        config = Path(self.trained_agent).parent / self.env_name / "config.yml"
        if self.continue_training and conf is None and config.exists():
            block = resuming.saved_block(self.algo, env, config)
        else:
            block = find_block(self.algo, env, conf)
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
                callback.save_vecnormalize = True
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
        if 0 < model.num_timesteps <= getattr(model, "learning_starts", 0):
            print("Nothing was learned: the run ended before learning_starts. Raise -n, or lower that.")

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        if normalizer := model.get_vec_normalize_env():  # the Zoo saves it after a buffer that may not fit
            normalizer.save(os.path.join(self.params_path, "vecnormalize.pkl"))
        super().save_trained_model(model)
        if self.interrupted:
            print(f"The saved model has had {model.num_timesteps:,} of {self.n_timesteps:,} steps.")
            raise KeyboardInterrupt

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        if self.block.values.get("replay_buffer_class", "") is None:  # or the saved model's would stay
            hyperparams = {"replay_buffer_class": None, "replay_buffer_kwargs": {}} | hyperparams
        # The block's own buffer is kept for now, to compare the saved one with.
        with patch.object(ALGOS[self.algo], "load_replay_buffer", create=True), reading(self.trained_agent):
            model: Any = super()._load_pretrained_agent(hyperparams, env)
        if hasattr(model, "replay_buffer"):
            place = self.block.place_of("replay_buffer_kwargs")
            resuming.load_buffer(model, Path(self.trained_agent), self.truncate_last_trajectory, place)
        restarts = "exploration_initial_eps" in map(str.lower, self.custom_hyperparams or ())
        if hasattr(model, "exploration_schedule") and model.num_timesteps and not restarts:
            model.exploration_schedule = epsilon_schedule(model, model.exploration_rate)
        return model

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        path = resuming.beside_checkpoint(Path(self.trained_agent), "vecnormalize")
        if path is None:
            return super()._maybe_normalize(env, eval_env)
        with reading(path):
            normalized = VecNormalize.load(str(path), env)
        if eval_env:
            normalized.training = normalized.norm_reward = False
        return normalized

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
