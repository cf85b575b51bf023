"""The key ``envs``: a study's tasks, each with its own keys laid over the study's."""

from dataclasses import dataclass, field
from typing import Any

from sb3_mrm.errors import Location, normalized
from sb3_mrm.study import limits
from sb3_mrm.study.plan.keys import KEYS, STUDY_KEYS, Keys, Layer, Name, checked

_TASK_KEYS = [key for key in KEYS if key not in STUDY_KEYS]


@dataclass(frozen=True)
class Task:
    """One env of a study.

    :param name: its key under ``envs``, or nothing in a study that has ``env`` instead
    :param keys: the study's, then the task's, then the flags
    :param arms: by arm, the task's further settings, or the name of the arm that it equals here
    """

    name: str
    keys: Keys
    arms: dict[str, Layer] = field(default_factory=dict)

    def layers(self, arm: str) -> list[Layer]:
        """An arm's settings on this task, in the order in which they are laid over the block."""
        own, location = self.arms.get(arm, (None, self.keys.source))
        if own is None or isinstance(own, dict):
            return [(self.keys.arms[arm], self.keys.at("arms") / arm), (own, location)]
        twin = location.choose(checked(Name, own, location), self.keys.arms, "arm")
        if twin in self.arms and not isinstance(self.arms[twin][0], dict | None):
            raise location.error(f"{twin} has no settings of its own on this task; name an arm that has.")
        return self.layers(twin)

    def score_range(self) -> list[float] | None:
        scores, location = self.keys.score_range, self.keys.at("score_range")
        if scores is not None and not self.name:
            raise location.error("this puts several envs on one scale; use it with 'envs', or leave it out.")
        if scores is not None and (len(scores) != 2 or scores[0] >= scores[1]):
            raise location.error("give the return of random play and a higher, good one, as in [22, 500].")
        return scores


def read_tasks(study: Keys, flags: dict[str, Any], only: list[str] | None) -> list[Task]:
    """The tasks that ``--envs`` keeps, in the file's order. A study with ``env`` has one, without a name."""
    flagged = study.with_flags(flags)
    if "envs" not in study.locations:
        if only:
            raise Location("--envs").error("this study has no 'envs' to choose from; use --env.")
        return [Task("", flagged)]
    if "env" in flagged.locations:
        raise flagged.at("env").error("give 'env' or 'envs', not both. --envs keeps some of a study's envs.")

    location, listed = study.at("envs"), study.envs
    if isinstance(listed, list | tuple):
        if not all(isinstance(env, str) for env in listed) or len(set(map(normalized, listed))) < len(listed):
            raise location.error("list each id once, or give a mapping from each task's name to its keys.")
        listed = dict.fromkeys(listed)
    if not 0 < len(listed := checked(dict[Name, Any], listed or {}, location)) <= limits.TASKS:
        raise location.error(f"a study has 1 to {limits.TASKS} envs, not {len(listed)}.")
    kept = [Location("--envs").choose(name, listed, "task") for name in only or listed]
    return [_read_task(study, name, typed, flags) for name, typed in listed.items() if name in kept]


def _read_task(study: Keys, name: str, typed: Any, flags: dict[str, Any]) -> Task:
    location, entries, arms = study.at("envs") / name, {}, {}
    for key, value in location.mapping(typed).items():
        at = location / key
        if normalized(key) in STUDY_KEYS:
            raise at.error("this key is for the whole study, so move it to the top.")
        if (
            at.choose(key, _TASK_KEYS, "key of a task", "Put a model's settings under 'hyperparams'.")
            == "arms"
        ):
            for arm, own in at.mapping(value).items():  # these change the study's arms, and replace none
                arms[(at / arm).choose(arm, study.arms, "arm")] = own, at / arm
        else:
            entries[key] = value
    keys = study.with_entries({"env": name}, location).with_entries(entries, location)
    return Task(name, keys.with_flags(flags), arms)
