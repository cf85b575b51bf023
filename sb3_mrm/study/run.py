"""One run: build the model as the Zoo would, train it, evaluate it, and return a plain record."""

import inspect
import json
import platform
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

import gymnasium as gym

import sb3_mrm
from sb3_mrm.errors import Location, SettingsError
from sb3_mrm.study import user_code
from sb3_mrm.study.evaluation import Evaluator
from sb3_mrm.study.plan import Protocol, as_plain, fingerprint
from sb3_mrm.study.recorder import Recorder, partition_stats
from sb3_mrm.zoo.blocks import Block
from sb3_mrm.zoo.launcher import import_packages
from sb3_mrm.zoo.manager import ModelBuilder

_UNLIMITED_STEPS = 2**62


@dataclass(frozen=True)
class Run:
    """All that a worker needs, on this machine or another.

    :param block: the algorithm, the env and their settings
    :param protocol: the budget and the evaluations
    :param packages: modules to import first, which register envs
    :param device: PyTorch's name for it
    :param seed: of the model and its envs
    :param film: whether the record also holds a GIF, under ``"gif"``
    :param sources: the user's own modules, as ``checked`` found them
    """

    block: Block
    protocol: Protocol
    packages: list[str]
    device: str = "auto"
    seed: int = 0
    film: bool = False
    sources: dict[str, bytes] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        """The block's values, less the budget that the protocol replaces."""
        return {key: value for key, value in sorted(self.block.values.items()) if key != "n_timesteps"}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(
            self.block.algo, self.block.env, self.settings, asdict(self.protocol), self.sources
        )

    def checked(self, location: Location) -> tuple["Run", Any]:
        """Build everything once, so that bad settings fail before any training.

        :return: this run with its ``sources``, and its buffer's labels, quotas and capacities, if any
        """
        builder = self._builder()
        try:
            model = builder.build()
            evaluator = Evaluator(builder, model, replace(self.protocol, eval_episodes=1, eval_max_steps=1))
            evaluator.after_training()
            if self.film:
                evaluator.film()
            evaluator.close()
            model.get_env().close()  # type: ignore[union-attr]
        except SettingsError:
            raise
        except Exception as error:
            raise location.error(f"cannot build this model: {type(error).__name__}: {error}") from error
        named = f"{as_plain(self.block.values)} {gym.spec(self.block.env).entry_point}"
        sources = user_code.collect(named, self.packages, self._confs_with_code())
        return replace(self, sources=sources), builder.partitions

    def random_return(self) -> float:
        """The mean return of random play, on the envs that evaluate this run."""
        builder = self._builder()
        model: Any = builder.build()
        with closing(model.get_env()), closing(Evaluator(builder, model, self.protocol)) as evaluator:
            return evaluator.random_play()

    def __call__(self, on_progress: Callable[[float], None]) -> dict[str, Any]:
        import_packages(self.packages, Location("gym_packages"))
        builder, protocol = self._builder(), self.protocol
        model: Any = builder.build()
        if self.device.partition(":")[0] not in ("auto", model.device.type):  # SB3 falls back in silence
            raise Location("--device").error(f"PyTorch finds no {self.device} here; use auto or cpu.")
        evaluator = Evaluator(builder, model, protocol)
        by_episodes = protocol.unit == "episodes"
        counts_episodes = "total_episodes" in inspect.signature(model.learn).parameters
        recorder = Recorder(protocol, evaluator, on_progress, stop=by_episodes and not counts_episodes)

        budget = {"total_timesteps": _UNLIMITED_STEPS if by_episodes else protocol.budget}
        if recorder.stop:
            _schedule_by_episodes(model, recorder)
        elif by_episodes:
            budget["total_episodes"] = protocol.budget
        callback = [*builder.callbacks, recorder] if builder.callbacks else recorder
        try:
            started = time.perf_counter()
            model.learn(**budget, callback=callback, log_interval=None)
            seconds = time.perf_counter() - started - recorder.evaluation_seconds
            record = {
                "seed": self.seed,
                "steps": model.num_timesteps,
                "updates": model._n_updates,
                "seconds": seconds,
                "versions": _versions() | {"device": model.device.type},
                "final": evaluator.after_training(),
                "partitions": as_plain(partition_stats(model)),
                "evaluations": recorder.evaluations,
                "checkpoints": recorder.checkpoints,
                "episodes": recorder.episodes,
            }
            return record | {"gif": evaluator.film()} if self.film else record
        finally:
            evaluator.close()
            model.get_env().close()

    def _confs_with_code(self) -> set[str]:
        """Where functions and classes in the settings come from. Their names do not show an edit."""
        confs = set()
        for key, value in self.block.values.items():
            objects: list[Any] = []
            json.dumps(value, default=objects.append)
            confs |= {self.block.location_of(key).source} if objects else set()
        return {conf for conf in confs if not conf.lower().endswith((".yml", ".yaml"))}

    def _builder(self) -> ModelBuilder:
        return ModelBuilder(self.block, self.seed, self.device)


def _schedule_by_episodes(model: Any, recorder: Recorder) -> None:
    """Make a stock algorithm's epsilon and learning rate follow the episodes, as ours can."""

    def update(*_: Any) -> None:
        model._current_progress_remaining = 1 - recorder.spent / recorder.protocol.budget

    model._update_current_progress_remaining = update


@cache
def _versions() -> dict[str, str]:
    libraries = ("stable-baselines3", "rl-zoo3", "gymnasium", "torch", "numpy", "numba")
    ours = {"sb3-mrm": sb3_mrm.__version__, "python": platform.python_version()}
    return ours | {library: version(library) for library in libraries}
