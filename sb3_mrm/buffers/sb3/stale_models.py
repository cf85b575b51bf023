"""Keeps SB3 from running the functions in a model that another version of Python saved."""

import base64
import io
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from stable_baselines3.common.save_util import open_path

from sb3_mrm.callers import is_loading_a_model, model_load_arguments
from sb3_mrm.stale_code import PYTHON, StaleCodeError, StaleFunction, Unpickler, holds_bytecode

# A model makes the first two anew as it loads, and a buffer sees to its own functions.
_NEVER_RUN = {"lr_schedule", "exploration_schedule", "replay_buffer"}


class StaleSchedule(StaleFunction):
    """Lets a model load, which asks for a learning rate before it restores the optimizer's own."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return 0.0 if is_loading_a_model() else super().__call__()


def with_stand_ins(path: Any, custom_objects: dict[str, Any] | None) -> dict[str, Any]:
    """``custom_objects`` for ``load``, and each other setting that holds stale functions, without them."""
    objects = dict(custom_objects or {})
    for name, pickled in _stale_settings(path).items():
        if name not in objects:
            complaint = _complaint([name])
            objects[name] = (
                StaleSchedule(*complaint)
                if name == "learning_rate"
                else Unpickler(io.BytesIO(pickled), StaleFunction(*complaint)).load()
            )
    return objects


def refuse_stale_model() -> None:
    """A buffer is built before a model calls any function, so it can stop a stock algorithm's ``load``."""
    if arguments := model_load_arguments():
        harmless = {*_NEVER_RUN, *(arguments["custom_objects"] or ()), *arguments["kwargs"]}
        if names := sorted(_stale_settings(arguments["path"]).keys() - harmless):
            raise StaleCodeError(*_complaint(names))


def _complaint(names: list[str]) -> tuple[str, str]:
    entries = ", ".join(f"{name!r}: ..." for name in names)
    return (
        f"A function or class in the model's {' and '.join(names)}",
        f"Give it again, with load(path, custom_objects={{{entries}}}), and save the model to keep it.",
    )


def _stale_settings(path: Any) -> dict[str, bytes]:
    """The pickles in a model's file that hold another Python's bytecode."""
    with ExitStack() as stack:
        if isinstance(path, str | Path):
            path = stack.enter_context(open_path(path, "r", suffix="zip"))
        archive = stack.enter_context(ZipFile(path))
        texts = {name: archive.read(name) for name in {"system_info.txt", "data"} & {*archive.namelist()}}
    if f"Python: {PYTHON}.".encode() in texts.get("system_info.txt", b""):
        return {}
    pickles = {
        name: base64.b64decode(value[":serialized:"])
        for name, value in json.loads(texts.get("data", "{}")).items()
        if isinstance(value, dict) and ":serialized:" in value
    }
    return {name: pickled for name, pickled in pickles.items() if holds_bytecode(pickled)}
