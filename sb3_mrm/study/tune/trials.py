"""An Optuna search whose trials each run over several seeds, alone or beside other machines."""

import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from statistics import median

import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_mrm.study.folder import RunError
from sb3_mrm.study.report.tables import figure
from sb3_mrm.study.run.engines import Engine, OnProgress, StoppedError
from sb3_mrm.study.run.progress import Bars
from sb3_mrm.zoo.search import requeue, surviving_a_lost_trial

# Runs a trial seed by seed, and yields its score so far after each.
Scores = Callable[[optuna.Trial, OnProgress], Iterator[float]]
_STARTUP_TRIALS = 4
_POLL_SECONDS = 0.5


class Search:
    """The trial of the starting settings has ``"start"`` among its ``user_attrs``.

    :param storage: holds the trials
    :param name: of the search in the storage
    :param scores: runs a trial
    :param seeds: how many a whole trial has
    :param sign: 1 to maximize the score, -1 to minimize it
    :param sampler_seed: ``None`` where machines share the search, or they would all draw the same trials
    """

    def __init__(
        self,
        storage: optuna.storages.BaseStorage,
        name: str,
        scores: Scores,
        seeds: int,
        sign: int,
        sampler_seed: int | None,
    ) -> None:
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self.scores, self.seeds, self.sign = scores, seeds, sign
        self.study = optuna.create_study(
            storage=storage,
            study_name=name,
            direction="maximize" if sign > 0 else "minimize",
            load_if_exists=True,
        )
        # A resumed search must not repeat the draws of its first part.
        seed = None if sampler_seed is None else sampler_seed + len(self.study.trials)
        self.study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=2 * _STARTUP_TRIALS, seed=seed, multivariate=True, group=True, constant_liar=True
        )
        self.errors: list[RunError] = []
        self._begun = threading.Event()

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states)

    def recover(self) -> None:
        """Queue again the trials that an earlier process, the storage's only user, left running."""
        for trial in self.trials(TrialState.RUNNING):
            requeue(self.study, trial)
            self.study.tell(trial.number, state=TrialState.FAIL)

    def run(self, total: int, start: dict[str, float], engine: Engine) -> None:
        """Work until the search has ``total`` trials, and wait for those that other machines hold.

        :raises RunError: if the starting settings, whose parameters are ``start``, cannot be run
        """
        alive = self.trials(TrialState.WAITING, TrialState.RUNNING, TrialState.COMPLETE)
        if not any("start" in trial.user_attrs for trial in alive):
            self.study.enqueue_trial(start, {"start": True})
        pending: list[Future[None]] = []
        done = len(self.trials(TrialState.COMPLETE, TrialState.PRUNED))
        print(f"{total} trials on up to {self.seeds} seeds, {max(total - done, 0)} to do.")
        with Bars(f"{total} trials", max(total - done, 1)) as bars:
            while True:
                for future in [future for future in pending if future.done()]:
                    pending.remove(future)
                    future.result()
                optuna.storages.fail_stale_trials(self.study)
                counted = self.trials(TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)
                if len(counted) + len(self.errors) < total and len(pending) < engine.jobs:
                    self._begun.clear()
                    pending.append(engine.threads.submit(self._one_trial, bars))
                    pending[-1].add_done_callback(lambda _: self._begun.set())
                    self._begun.wait()  # until the new trial is counted
                elif pending:
                    wait(pending, _POLL_SECONDS, FIRST_COMPLETED)
                elif any(trial.state == TrialState.RUNNING for trial in counted):
                    time.sleep(_POLL_SECONDS)
                else:
                    return

    def _one_trial(self, bars: Bars) -> None:
        with surviving_a_lost_trial():
            self.study.optimize(lambda trial: self._objective(trial, bars), 1)

    def _objective(self, trial: optuna.Trial, bars: Bars) -> float:
        self._begun.set()
        is_start = "start" in trial.user_attrs
        title = f"trial {trial.number}" + (", the start" if is_start else "")
        try:
            with bars.piece(title) as on_progress:
                for seeds, score in enumerate(self.scores(trial, on_progress), 1):
                    trial.report(score, seeds)
                    if seeds < self.seeds and not is_start and self._is_below_median(score, seeds):
                        bars.say(f"{title}: {figure(score)}, pruned after {seeds} of its seeds")
                        raise optuna.TrialPruned
        except StoppedError:
            self.study.enqueue_trial(trial.params, trial.user_attrs)
            raise
        except RunError as error:
            if is_start:
                raise
            self.errors.append(error)
            bars.say(f"{title} FAILED: {error.summary}")
            return math.nan  # Optuna marks it failed, not pruned
        bars.say(f"{title}: {figure(score)} with {trial.user_attrs['summary']}")
        return score

    def _is_below_median(self, score: float, seeds: int) -> bool:
        # Optuna's MedianPruner would spare a trial for good after one lucky seed.
        others = [trial.intermediate_values[seeds] for trial in self.trials(TrialState.COMPLETE)]
        return len(others) >= _STARTUP_TRIALS and self.sign * (score - median(others)) < 0
