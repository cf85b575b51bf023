"""The user's own code and data: part of a run's fingerprint. The modules are also sent along to a cluster."""

import hashlib
import io
import re
import sys
import tempfile
from collections.abc import Collection
from functools import cache
from pathlib import Path
from types import CodeType

import cloudpickle

from sb3_mrm.errors import Location

FROM_PYTHON = Location("the study")  # where a mapping's values were typed
_DOTTED_NAME = re.compile(r"(?<![\w./])([^\W\d]\w*)[.:][^\W\d]")
_IMPORT = re.compile(r"^\s*(?:from\s+(\w+)|import\s+([\w., ]+))", re.MULTILINE)


def collect(settings: str, packages: list[str], confs: Collection[str] = ()) -> dict[str, bytes]:
    """The files of the local modules that are named here, and of those that they import, by path.

    :param confs: Python files or modules that settings come from
    """
    modules = [*packages, *(conf for conf in confs if not conf.endswith(".py"))]
    names = {*_DOTTED_NAME.findall(settings), *(module.partition(".")[0] for module in modules)}
    sources = {}

    def add(key: str, path: Path) -> None:
        sources[key] = source = path.read_bytes().replace(b"\r\n", b"\n")
        for one, several in _IMPORT.findall(source.decode(errors="replace")):
            names.update(re.findall(r"(?<![\w.])\w+", one or several))

    for path in (Path(conf) for conf in confs if conf.endswith(".py")):
        add(f"-conf/{path.name}", path)  # it may lie anywhere, and is never imported
    seen = {"sb3_mrm", "__main__", ""}
    while names - seen:
        seen.add(name := min(names - seen))
        is_package = name in sys.modules and Path(name).is_dir() and not Path(f"{name}.py").exists()
        for path in filter(Path.is_file, Path(name).rglob("*.py") if is_package else [Path(f"{name}.py")]):
            add(path.as_posix(), path)
    return dict(sorted(sources.items()))


class _StablePickler(cloudpickle.Pickler):
    """Leaves out what differs between sessions: file names, line numbers, ids of classes, and set order."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if type(value) is str:  # as bytes, since pickle tells equal strings apart by their addresses
            return b"" if re.fullmatch(r"[0-9a-f]{32}|.*\.py", value) else value.encode() + b"."
        return None


def digest(objects: object) -> bytes:
    """Changes with their state and, for those that a script or a notebook defines, with their code."""
    _StablePickler(file := io.BytesIO()).dump(objects)
    return hashlib.sha256(file.getvalue()).digest()


def digest_of_files(path: Path) -> bytes:
    """Of a file, which may lack SB3's suffix, or of those in a folder."""
    total = hashlib.sha256()
    for file in filter(Path.is_file, [path, Path(f"{path}.pkl"), *sorted(path.rglob("*"))]):
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                total.update(block)
    return total.digest()


_installed: dict[str, bytes] = {}


def install(sources: dict[str, bytes]) -> None:
    """Make collected modules importable in this process, in place of any earlier version."""
    if sources.items() <= _installed.items():
        return
    folder = tempfile.mkdtemp(dir=_scratch().name)
    for name, source in sources.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source)
    sys.path.insert(0, folder)
    roots = {Path(name).parts[0].removesuffix(".py") for name in sources}
    for module in [module for module in sys.modules if module.partition(".")[0] in roots]:
        del sys.modules[module]
    _installed.clear()
    _installed.update(sources)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="sb3-mrm-")
