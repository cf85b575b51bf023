"""The key ``envs``: a study's tasks, each with its own keys laid over the study's."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sb3_mrm.errors import Location, normalized
from sb3_mrm.study import limits
from sb3_mrm.study.entries import KEYS, TASK_KEYS, Entries, as_number, check_name, choose_arm

Layer = tuple[Any, Location]  # settings as they were typed, and where


@dataclass(frozen=True)
class Task:
    """One env of a study.

    :param name: its key under ``envs``, or nothing in a study that has ``env`` instead
    :param entries: the study's keys, then the task's, then the flags
    :param arms: by arm, the task's further settings, or the name of the arm that it equals here
    """

    name: str
    entries: Entries
    arms: dict[str, Layer] = field(default_factory=dict)

    def layers(self, arm: str, listed: dict[str, Any]) -> list[Layer]:
        """An arm's settings on this task, in the order in which they are laid over the block."""
        own, location = self.arms.get(arm, (None, self.entries.location))
        if own is None or isinstance(own, dict):
            return [(listed[arm], self.entries.at("arms") / arm), (own, location)]
        twin = choose_arm(own, listed, location)
        if twin in self.arms and not isinstance(self.arms[twin][0], dict | None):
            raise location.error(f"{twin} has no settings of its own on this task; name an arm that has.")
        return self.layers(twin, listed)

    def score_range(self) -> list[float] | None:
        typed, location = self.entries.values.get("score_range"), self.entries.at("score_range")
        if typed is None:
            return None
        if not self.name:
            raise location.error("this puts several envs on one scale; use it with 'envs', or leave it out.")
        scores = [as_number(score, location) for score in typed] if isinstance(typed, list) else []
        if len(scores) != 2 or scores[0] >= scores[1]:
            raise location.error("give the return of random play and a higher, good one, as in [22, 500].")
        return scores


def read_tasks(
    study: Entries, flags: dict[str, Any], only: list[str] | None, arms: dict[str, Any], folder: Path
) -> list[Task]:
    """The tasks that ``--envs`` keeps, in the file's order. A study with ``env`` has one, without a name."""
    flagged = study.with_flags(flags)
    if "envs" not in study.values:
        if only:
            raise Location("--envs").error("this study has no 'envs' to choose from; use --env.")
        return [Task("", flagged)]
    if "env" in flagged.values:
        raise flagged.at("env").error("give 'env' or 'envs', not both. --envs keeps some of a study's envs.")

    location, listed = study.at("envs"), study.values["envs"]
    if isinstance(listed, list):
        if not all(isinstance(env, str) for env in listed) or len(set(map(normalized, listed))) < len(listed):
            raise location.error("list each id once, or give a mapping from each task's name to its keys.")
        listed = dict.fromkeys(listed)
    if not 0 < len(listed := location.mapping(listed)) <= limits.TASKS:
        raise location.error(f"a study has 1 to {limits.TASKS} envs, not {len(listed)}.")
    kept = [Location("--envs").choose(name, listed, "task") for name in only or listed]

    tasks = []
    for name in filter(kept.__contains__, listed):
        check_name(name, location / name)
        entries, own_arms = _task_entries(study, name, listed[name], folder), {}
        # Under a task, 'arms' changes the study's arms, and does not replace them.
        if (at := entries.at("arms")).keys[:1] == location.keys:
            for arm, own in at.mapping(entries.values["arms"]).items():
                own_arms[choose_arm(arm, arms, at / arm)] = own, at / arm
            entries.locations["arms"] = study.at("arms")
        tasks.append(Task(name, entries.with_flags(flags), own_arms))
    return tasks


def _task_entries(study: Entries, name: str, typed: Any, folder: Path) -> Entries:
    location = study.at("envs") / name
    for key in location.mapping(typed):
        if normalized(key) in KEYS and normalized(key) not in TASK_KEYS:
            raise (location / key).error("this key is for the whole study, so move it to the top.")
        (location / key).choose(
            key, TASK_KEYS, "key of a task", "Put a model's settings under 'hyperparams'."
        )
    entries = study.with_entries(typed or {}, location, folder)
    if "env" not in entries.values:
        entries.values["env"], entries.locations["env"] = name, location
    return entries
