"""The keys of a study, checked by pydantic, with errors that say where they were typed."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, StringConstraints, TypeAdapter, ValidationError

from sb3_mrm.checks import whole_number
from sb3_mrm.errors import Location, SettingsError
from sb3_mrm.study import limits
from sb3_mrm.study.plan import Plan, Protocol

Layer = tuple[Any, Location]  # a value as it was typed, and where

ARM_KEYS = ("algo", "env", "conf", "seeds")
STUDY_KEYS = (
    *("envs", "name", "first_seed", "metric", "baseline", "rivals"),
    *("gif", "keep_models", "tensorboard"),
)
_BUDGETS = {"steps", "episodes"}
_NOT_A_NUMBER = "expected a number such as 500 or 0.5, not {input!r:.60}."
_MESSAGES = {  # by pydantic's type of error
    "value_error": "{ctx[error]}",
    "float_parsing": _NOT_A_NUMBER,
    "finite_number": _NOT_A_NUMBER,
    "dict_type": "expected entries of the form 'key: value', not {input!r:.60}.",
    "string_type": "expected a name, not {input!r:.60}. Quote a name such as 'off' or '0.5'.",
    "string_pattern_mismatch": f"a name is one line of 1 to {limits.NAME_LENGTH} characters.",
}


def _count(high: int, low: int = 1) -> BeforeValidator:
    return BeforeValidator(lambda value, info: whole_number(info.field_name, str(value), low, high))


_ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple | range) else [value])
_BY_METRIC = BeforeValidator(lambda value: value if isinstance(value, dict) else {"final_return": value})
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(str)]  # or true would count as 1
Name = Annotated[
    str, StringConstraints(pattern=rf"^ *[^\x00-\x20][^\x00-\x1f]{{0,{limits.NAME_LENGTH - 1}}}$")
]


class _Typed(BaseModel):
    """What a user may type. docs/studies.md explains each key."""

    env: Any = None
    envs: Any = None
    algo: Any = None
    conf: Any = None
    gym_packages: Annotated[list[str], _ONE_OR_MORE] = []
    hyperparams: Any = None
    arms: dict[Name, Any] = {}
    steps: Annotated[int, _count(limits.BUDGET)] = 0
    episodes: Annotated[int, _count(limits.BUDGET)] = 0
    seeds: Annotated[int, _count(limits.SEEDS)] = 5
    first_seed: Annotated[int, _count(limits.SEED, low=0)] = 0
    eval_episodes: Annotated[int, _count(limits.EVAL_EPISODES)] = 0
    eval_every: Annotated[int, _count(limits.BUDGET, low=0)] = 0
    curve_episodes: Annotated[int, _count(limits.EVAL_EPISODES)] = 0
    eval_starts: dict[Any, Annotated[list[Any], _ONE_OR_MORE]] = {}
    eval_max_steps: Annotated[int, _count(limits.BUDGET)] = Protocol.eval_max_steps
    metric: str = Plan.metric
    baseline: str | None = None
    rivals: dict[str, Annotated[list[str], _ONE_OR_MORE]] = {}
    success_return: Number | None = None
    threshold: Number | None = None
    score_range: Annotated[list[Number], _ONE_OR_MORE] | None = None
    window: Annotated[int, _count(limits.BUDGET)] = Plan.window
    references: dict[Name, Annotated[dict[str, Number], _BY_METRIC]] = {}
    name: str | None = None
    gif: str | bool = False
    keep_models: bool = False
    tensorboard: bool = False


KEYS = tuple(_Typed.model_fields)


class Keys(_Typed):
    """The keys of a study, a task or an arm, each with the location where it was typed."""

    source: Location = Location("the command line")
    folder: Path = Path()  # of the study file
    locations: dict[str, Location] = {}
    all_hyperparams: list[Layer] = []  # the study's, then a task's

    def at(self, key: str) -> Location:
        return self.locations.get(key, self.source / key)

    def with_entries(self, typed: dict[Any, Any], location: Location) -> "Keys":
        """These keys with more from the study's file."""
        entries: dict[str, Layer] = {}
        for name, value in typed.items():
            if (key := (location / name).choose(name, KEYS, "key")) in entries:
                raise (location / name).error("this key is given twice; remove one.")
            if key == "conf" and str(value).lower().endswith((".yml", ".yaml", ".py")):
                value = str(self.folder / value)
            entries[key] = value, location / name
        return self._with(entries)

    def with_flags(self, flags: dict[str, Any]) -> "Keys":
        """These keys with the flags that were given laid over them."""
        given = {key: value for key, value in flags.items() if value not in (None, [])}
        return self._with({key: (given[key], Location("--" + key.replace("_", "-"))) for key in given})

    def _with(self, entries: dict[str, Layer]) -> "Keys":
        try:
            given = _Typed.model_validate(
                {key: value for key, (value, _) in entries.items() if value is not None}
            )
        except ValidationError as error:
            key, *way = error.errors()[0]["loc"]
            _, location = entries[str(key)]
            raise _plain(error, location / way[0] if way else location) from None
        # A new budget replaces the old one, whichever their units.
        replaced = entries.keys() | (_BUDGETS if entries.keys() & _BUDGETS else set())
        new = self.model_copy(update={key: getattr(given, key) for key in replaced})
        new.locations = self.locations | {key: location for key, (_, location) in entries.items()}
        if "hyperparams" in entries:
            new.all_hyperparams = [*self.all_hyperparams, entries["hyperparams"]]
        return new


def checked(kind: Any, value: Any, location: Location) -> Any:
    """``value`` as one of the types above."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise _plain(error, location) from None


def _plain(error: ValidationError, location: Location) -> SettingsError:
    problem = error.errors()[0]
    return location.error(_MESSAGES.get(problem["type"], "{msg}.").format(**problem))
