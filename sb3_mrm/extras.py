"""Imports of optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from gymnasium.error import DependencyNotInstalled

_EXTRA_OF = {"Box2D": "box2d", "pygame": "render", "MuJoCo": "tasks"}


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say how to install the extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(error.name, extra) from error


@contextmanager
def naming_extras() -> Iterator[None]:
    """Where an env misses a library, say which of our extras brings it."""
    try:
        yield
    except Exception as error:
        for link in (error, error.__cause__):
            for library, extra in _EXTRA_OF.items():
                if isinstance(link, DependencyNotInstalled) and str(link).startswith(library):
                    raise _missing(library, extra) from error
            if isinstance(link, ModuleNotFoundError) and link.name == "minigrid":
                raise _missing(link.name, "tasks") from error
            if isinstance(link, MissingExtraError):
                raise link from None
        raise


def _missing(library: str | None, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f"This needs {library}, which comes with sb3-mrm's '{extra}' extra. "
        f'Run: pip install "sb3-mrm[{extra}]"'
    )
