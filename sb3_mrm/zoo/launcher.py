"""Runs the Zoo's own ``train``, ``enjoy`` and ``record_video`` scripts."""

import argparse
import re
import runpy
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from importlib import import_module
from itertools import pairwise
from typing import Any

from sb3_mrm.errors import Location
from sb3_mrm.extras import require
from sb3_mrm.zoo import register
from sb3_mrm.zoo.patches import patch

_STEP_FLAGS = ("-n", "--n-timesteps", "--eval-freq", "--save-freq")
# What the Zoo and SB3 say, the flag at fault, and the remedy.
_PLAIN_MISTAKES = {
    r"folder was not found$": ("--folder", "Pass the --folder, --algo and --env that train logged with."),
    r"^No (model|checkpoint) found for": (
        "--exp-id",
        "Choose a run that has one. A run that was cut short may have a model for --load-best or "
        "--load-last-checkpoint.",
    ),
    r"^The trained_agent must be": ("-i", "Pass a saved model, such as logs/ALGO/ENV_1/ENV.zip."),
    r"^The algorithm only supports": (
        "--algo",
        "Use mrm_dqn for discrete actions, or sac for continuous ones.",
    ),
}


class _KeyValues(argparse.Action):
    """The Zoo's ``KEY:VALUE`` arguments. A value that is not Python, such as a bare name, is YAML."""

    def __call__(
        self, parser: object, namespace: object, values: Any, option_string: str | None = None
    ) -> None:
        from sb3_mrm.yaml_files import read_value

        found = {}
        for key, _, value in (pair.partition(":") for pair in values):
            if not value:
                raise Location(str(option_string)).error(f"expected KEY:VALUE without spaces, not {key!r}.")
            try:
                found[key] = eval(value, vars(import_module("rl_zoo3.utils")))
            except (NameError, SyntaxError):
                found[key] = read_value(value)
        setattr(namespace, self.dest, found)


def import_packages(names: Iterable[str], location: Location) -> None:
    """Import the modules that register a user's envs."""
    for name in names:
        try:
            import_module(name)
        except (ImportError, TypeError) as error:
            raise location.error(
                f"cannot import {name!r}: {error}. Name a module that is installed or in the current "
                "folder, without '.py'."
            ) from error


def launch(script: str, arguments: list[str]) -> None:
    """Run ``rl_zoo3.<script>`` with these command-line arguments."""
    with ExitStack() as stack:
        stack.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [f"sb3-mrm {script}", *arguments]
        register()
        stack.enter_context(patch(StoreDict=_KeyValues))
        from sb3_mrm.zoo.lookup import known_algo, known_env
        from sb3_mrm.zoo.playback import playing

        parser = argparse.ArgumentParser("sb3-mrm", add_help=False, allow_abbrev=False)
        parser.add_argument("--algo", default="ppo")
        parser.add_argument("--env", default="CartPole-v1")
        parser.add_argument("--gym-packages", nargs="+", default=[])
        ours, others = parser.parse_known_args(sys.argv[1:])
        import_packages(ours.gym_packages, Location("--gym-packages"))
        algo, env = known_algo(ours.algo, Location("--algo")), known_env(ours.env, Location("--env"))
        sys.argv[1:] = ["--algo", algo, "--env", env, *_with_whole_numbers(others)]

        if script == "train":
            sys.argv += ["--gym-packages", *ours.gym_packages] if ours.gym_packages else []
        else:
            # The Zoo's default folder is not where it trains, and makes it download from a hub.
            sys.argv[1:1] = ["--folder", "logs"]
            stack.enter_context(playing(algo))
        if script == "record_video":
            require("moviepy", "render")
        try:
            runpy.run_module(f"rl_zoo3.{script}", run_name="__main__")
        except (AssertionError, ValueError) as error:
            for pattern, (flag, advice) in _PLAIN_MISTAKES.items():
                if re.search(pattern, str(error)):
                    raise Location(flag).error(f"{error}. {advice}") from error
            raise


def _with_whole_numbers(arguments: list[str]) -> list[str]:
    """Write out a count of steps such as ``1e5``, which the Zoo's parsers refuse."""
    written = []
    for before, argument in pairwise(["", *arguments]):
        flag, equals, value = argument.rpartition("=")
        is_count = (flag or before) in _STEP_FLAGS and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", value)
        is_whole = is_count and float(value).is_integer()
        written.append(f"{flag}{equals}{float(value):.0f}" if is_whole else argument)
    return written
