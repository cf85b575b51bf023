"""Reads YAML as people type it, remembering the line of every key, and writes it back."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from sb3_mrm.errors import Location, SettingsError

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000
_TAG = "tag:yaml.org,2002:"
_HOLD_NAMES = (["arms"], ["references"], ["envs"], ["rivals"])
_ARE_NAMES = (["baseline"], ["name"], ["gif"])
_NOT_BOOLEAN_KEYS = ("on", "off", "yes", "no")


class _Loader(yaml.SafeLoader):
    """PyYAML's YAML 1.1 reads ``1e5`` as text, ``010`` as eight and the key ``off`` as false."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        node = super().compose_node(parent, index)
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        if is_key and isinstance(node, yaml.ScalarNode) and node.value.lower() in _NOT_BOOLEAN_KEYS:
            node.tag = _TAG + "str"
        return node

    def construct_yaml_float(self, node: yaml.ScalarNode) -> float:
        number = super().construct_yaml_float(node)
        return int(number) if "e" in node.value.lower() and number.is_integer() else number

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdecimal() else super().construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that the loader would take for a number."""


yaml.add_implicit_resolver(
    _TAG + "float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
    _Loader,
    _Dumper,
)
_Loader.add_constructor(_TAG + "float", _Loader.construct_yaml_float)
_Loader.add_constructor(_TAG + "int", _Loader.construct_yaml_int)


def read_yaml(path: Path) -> tuple[dict[Any, Any], Location]:
    """The mapping in a YAML file, and the location from which errors can point into it."""
    location = Location(str(path))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise location.error(f"cannot read this file: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise location.error(f"a settings file may hold at most {MAX_BYTES:,} bytes.")
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        if root is None:
            raise location.error("the file is empty.")
        for count, _ in enumerate(_note_lines(root, location)):
            if count > MAX_VALUES:
                raise location.error(
                    f"a settings file may hold at most {MAX_VALUES:,} values, aliases expanded."
                )
        return location.mapping(loader.construct_document(root)), location
    except yaml.reader.ReaderError as error:
        raise location.error(f"{error.reason} at byte {error.position}. Save the file as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "\N{NO-BREAK SPACE}" in (getattr(error.problem_mark, "buffer", None) or ""):
            problem += ". The file holds no-break spaces, as web pages do; replace them by plain ones"
        raise Location(f"{path}{line}").error(f"this is not valid YAML: {problem}.") from error
    except SettingsError:
        raise
    except ValueError as error:
        raise location.error(f"a value does not fit its form ({error}); put it in quotes.") from error
    except RecursionError as error:
        raise location.error("values are nested too deeply, or an alias contains itself.") from error


def read_value(text: str) -> object:
    """One value typed on the command line, as a file would give it; other text stays as it is."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):
        return text


def as_yaml(value: object) -> str:
    """Text that ``read_yaml`` reads back as ``value``."""
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def _note_lines(node: yaml.Node, location: Location) -> Iterator[None]:
    """Fill ``location.lines`` and ``location.anchored`` and refuse repeated keys, yielding once per value."""
    yield
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _note_lines(item, location / index)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise location.error("a key must be a plain name; put it in quotes.")
            entry = location / key.value
            entry.lines[entry.keys] = key.start_mark.line + 1
            # An arm may be called "true" or "0.50".
            way = [name.casefold() for name in entry.keys]
            way = way[2:] if way[0] == "envs" and way[2:] else way  # a task has a study's keys
            if way[:-1] in _HOLD_NAMES and key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
            if way in _ARE_NAMES and isinstance(value, yaml.ScalarNode) and value.value:
                value.tag = _TAG + "str"
            meaning = key.value if key.tag == _TAG + "str" else read_value(key.value)
            if meaning in seen:
                raise entry.error("this key is given twice; remove one.")
            seen.add(meaning)
            if (value.start_mark.buffer or "").startswith("&", value.start_mark.pointer):
                entry.anchored.add(entry.keys)
            yield from _note_lines(value, entry)
