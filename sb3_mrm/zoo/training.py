"""The experiment manager behind ``sb3-mrm train``: the Zoo's, with its traps closed."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pprint import pprint
from typing import Any
from unittest.mock import patch

from rl_zoo3 import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import sb3_mrm
from sb3_mrm.dqn.loop import epsilon_schedule
from sb3_mrm.files import reading
from sb3_mrm.zoo import resuming
from sb3_mrm.zoo.errors import Place
from sb3_mrm.zoo.lookup import find_block
from sb3_mrm.zoo.optimizing import OptimizingManager


class TrainingManager(OptimizingManager):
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
        updates, warm_up = model._n_updates, None
        if self.continue_training and hasattr(model, "replay_buffer"):
            self.callbacks.append(warm_up := resuming.ShorterWarmUp(model))
        super().learn(model)
        if warm_up:
            warm_up.restore()
        if model._n_updates == updates and hasattr(model, "learning_starts") and not self.interrupted:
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
