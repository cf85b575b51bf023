"""An Optuna search whose trials each run over several seeds, alone or beside other machines."""

import math
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_mrm.study.engines import RunError, StoppedError
from sb3_mrm.study.progress import Bars
from sb3_mrm.study.tables import figure
from sb3_mrm.zoo.search import quota_params, requeue, suggest_quotas

# The score of some buffer arguments on one seed, which reports its progress.
Score = Callable[[dict[str, Any], int, Callable[[float], None]], float]
_STARTUP_TRIALS = 4
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Space:
    """The buffer arguments to search.

    :param start: the starting quotas, with the capacities and ``bias_correction`` if there are any
    :param extras: which of those two are searched as well
    """

    start: dict[str, Any]
    extras: list[str]

    def suggest(self, trial: optuna.Trial) -> dict[str, Any]:
        labels = self.start["quotas"]
        suggested: dict[str, Any] = {"quotas": suggest_quotas(trial, labels)}
        if "capacities" in self.extras:
            suggested["capacities"] = suggest_quotas(trial, labels, "capacity")
        if "bias_correction" in self.extras:
            suggested["bias_correction"] = round(trial.suggest_float("bias_correction", 0, 1), 3)
        return suggested

    def start_params(self) -> dict[str, float]:
        params = quota_params(self.start["quotas"])
        if "capacities" in self.extras:
            params |= quota_params(self.start.get("capacities") or self.start["quotas"], "capacity")
        if "bias_correction" in self.extras:
            params["bias_correction"] = self.start.get("bias_correction", 0)
        return params


class Search:
    """Each trial keeps its buffer arguments in ``user_attrs["buffer"]``; the start's are empty.

    :param storage: holds the trials
    :param name: of the search in the storage
    :param space: what to vary
    :param score: runs one seed
    :param seeds: the same for every trial, so that trials differ by their settings alone
    :param sign: 1 to maximise the score, -1 to minimise it
    :param sampler_seed: ``None`` where machines share the search, or they would all draw the same trials
    """

    def __init__(
        self,
        storage: optuna.storages.BaseStorage,
        name: str,
        space: Space,
        score: Score,
        seeds: list[int],
        sign: int,
        sampler_seed: int | None,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self.space, self.score, self.seeds = space, score, seeds
        self.study = optuna.create_study(
            storage=storage,
            study_name=name,
            direction="maximize" if sign > 0 else "minimize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_STARTUP_TRIALS),
            load_if_exists=True,
        )
        # A resumed search must not repeat the draws of its first part.
        seed = None if sampler_seed is None else sampler_seed + len(self.study.trials)
        self.study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=2 * _STARTUP_TRIALS, seed=seed, multivariate=True, constant_liar=True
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

    def run(self, total: int, jobs: int, threads: ThreadPoolExecutor) -> None:
        """Work until the search has ``total`` trials, and wait for those that other machines hold.

        :raises RunError: if the starting quotas cannot be run
        """
        alive = self.trials(TrialState.WAITING, TrialState.RUNNING, TrialState.COMPLETE)
        if not any("start" in trial.user_attrs for trial in alive):
            self.study.enqueue_trial(self.space.start_params(), {"start": True})
        pending: list[Future[None]] = []
        done = len(self.trials(TrialState.COMPLETE, TrialState.PRUNED))
        print(f"{total} trials of up to {len(self.seeds)} runs, {max(total - done, 0)} to do.")
        with Bars(f"{total} trials", max(total - done, 1)) as bars:
            while True:
                for future in [future for future in pending if future.done()]:
                    pending.remove(future)
                    future.result()
                optuna.storages.fail_stale_trials(self.study)
                states = [
                    trial.state
                    for trial in self.trials(TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)
                ]
                if len(states) + len(self.errors) < total and len(pending) < jobs:
                    self._begun.clear()
                    pending.append(threads.submit(self.study.optimize, partial(self._objective, bars), 1))
                    pending[-1].add_done_callback(lambda _: self._begun.set())
                    self._begun.wait()  # until the new trial is counted
                elif pending:
                    wait(pending, _POLL_SECONDS, FIRST_COMPLETED)
                elif TrialState.RUNNING in states:
                    time.sleep(_POLL_SECONDS)
                else:
                    return

    def _objective(self, bars: Bars, trial: optuna.Trial) -> float:
        self._begun.set()
        is_start, suggested = "start" in trial.user_attrs, self.space.suggest(trial)
        buffer = {} if is_start else suggested
        trial.set_user_attr("buffer", buffer)
        title = f"trial {trial.number}" + (", the start" if is_start else "")
        scores: list[float] = []
        try:
            with bars.piece(title) as show:
                for seed in self.seeds:
                    scores.append(
                        self.score(buffer, seed, lambda done: show((len(scores) + done) / len(self.seeds)))
                    )
                    trial.report(fmean(scores), len(scores))
                    if len(scores) < len(self.seeds) and not is_start and trial.should_prune():
                        bars.say(f"{title}: {figure(fmean(scores))}, pruned after {len(scores)} of its runs")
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
        shares = ", ".join(f"{label} {share:.0%}" for label, share in suggested["quotas"].items())
        bars.say(f"{title}: {figure(fmean(scores))} with {shares}")
        return fmean(scores)
