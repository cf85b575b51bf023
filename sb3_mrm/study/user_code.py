"""The user's modules in the current folder: part of a run's settings, and sent along to a cluster."""

import re
import sys
import tempfile
from functools import cache
from pathlib import Path

_DOTTED_NAME = re.compile(r"(?<![\w./])([^\W\d]\w*)[.:][^\W\d]")
_IMPORT = re.compile(r"^\s*(?:from\s+(\w+)|import\s+([\w., ]+))", re.MULTILINE)


def collect(settings: str, packages: list[str]) -> dict[str, bytes]:
    """The files of the local modules that are named here, and of those that they import, by path."""
    names = {*_DOTTED_NAME.findall(settings), *(package.partition(".")[0] for package in packages)}
    seen = {"sb3_mrm"}
    sources = {}
    while names - seen:
        seen.add(name := min(names - seen))
        is_package = name in sys.modules and Path(name).is_dir() and not Path(f"{name}.py").exists()
        for path in filter(Path.is_file, Path(name).rglob("*.py") if is_package else [Path(f"{name}.py")]):
            sources[path.as_posix()] = source = path.read_bytes().replace(b"\r\n", b"\n")
            for module, modules in _IMPORT.findall(source.decode(errors="replace")):
                names.update(re.findall(r"(?<![\w.])\w+", module or modules))
    return dict(sorted(sources.items()))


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
