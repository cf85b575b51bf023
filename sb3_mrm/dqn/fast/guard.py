"""The one test of whether a shortcut applies: nothing that it bypasses has been changed."""

from collections.abc import Callable, Iterable, Sized
from inspect import unwrap
from itertools import product
from operator import is_
from typing import Any, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle

Shortcut = TypeVar("Shortcut")

_LIBRARIES = ("torch.", "stable_baselines3.", "gymnasium.", "sb3_mrm.")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _MODULE_HOOKS)


class Guard:
    """Answers questions about objects, and notes each fact that the answers rest on.

    The questions are asked once. :meth:`holds` then checks the facts, in microseconds.
    """

    def __init__(self) -> None:
        # Parallel lists, so that `holds` loops in C.
        self._owners, self._names, self._attributes = list[object](), list[str](), list[object]()
        self._dicts, self._keys, self._items = list[dict](), list[str](), list[object]()
        self._containers, self._lengths = list[Sized](), list[int]()
        self._asked = set[tuple[int, str]]()
        self._hook_tables, self._hooks_ever_added = list[tuple[object, str]](), -1

    def holds(self) -> bool:
        if RemovableHandle.next_id != self._hooks_ever_added:  # PyTorch numbers the hooks of every kind
            if any(getattr(owner, name) for owner, name in self._hook_tables):
                return False
            self._hooks_ever_added = RemovableHandle.next_id
        return (
            all(map(is_, map(getattr, self._owners, self._names), self._attributes))
            and all(map(is_, map(dict.get, self._dicts, self._keys), self._items))
            and list(map(len, self._containers)) == self._lengths
        )

    def attribute(self, owner: object, name: str) -> Any:
        value = getattr(owner, name)
        if (id(owner), name) not in self._asked:
            self._asked.add((id(owner), name))
            self._owners.append(owner)
            self._names.append(name)
            self._attributes.append(value)
        return value

    def item(self, mapping: dict, key: str) -> Any:
        self._dicts.append(mapping)
        self._keys.append(key)
        self._items.append(mapping.get(key))
        return self._items[-1]

    def length(self, container: Sized) -> int:
        self._lengths.append(len(container))
        self._containers.append(container)
        return self._lengths[-1]

    def is_stock(self, instance: object, *methods: str) -> bool:
        """Tell whether no user has overridden, patched or replaced these methods."""
        return all(
            self.item(vars(instance), name) is None and _is_library_code(self.attribute(type(instance), name))
            for name in methods
        )

    def has_no_hooks(self, owners: Iterable[object], *names: str) -> bool:
        """Tell whether these tables of hooks are empty in every owner."""
        tables = list(product(owners, names))
        for owner, name in tables:
            if hooks := getattr(owner, name):
                return not self.length(hooks)
        self._hook_tables += tables
        return True

    def is_unhooked(self, network: nn.Module) -> bool:
        """Tell whether no hook sees the network's passes. Its layers and parameters become facts too."""
        for module in network.modules():
            for members in (module._modules, module._parameters):
                for name in members:
                    self.item(members, name)
            if isinstance(module, nn.Sequential):
                self.length(module._modules)
        has_no_global_hooks = self.has_no_hooks([nn.modules.module], *_GLOBAL_HOOKS)
        return has_no_global_hooks and self.has_no_hooks(network.modules(), *_MODULE_HOOKS)


def _is_library_code(function: Callable) -> bool:
    # A user's wrapper may copy a library's `__module__`, and a library's decorator may wrap a user's code.
    homes = (getattr(each, "__globals__", {}).get("__name__", "") for each in (function, unwrap(function)))
    return all(home.startswith(_LIBRARIES) for home in homes)


class FastPath:
    """A model's shortcuts. Each is kept while its guard holds, and then built again if it still can be."""

    def __init__(self) -> None:
        self._built: dict[Callable, tuple[tuple[object, ...], Guard, Any]] = {}

    def find(self, build: Callable[..., Shortcut | None], *subjects: object) -> Shortcut | None:
        """Return ``build``'s shortcut for the subjects as they are now, or None for the plain path."""
        try:
            built_for, guard, shortcut = self._built[build]
            if built_for == subjects and guard.holds():
                return shortcut
        except (KeyError, AttributeError):
            pass
        guard = Guard()
        try:
            shortcut = build(guard, *subjects)
        except AttributeError:  # a private name has gone from PyTorch
            shortcut = None
        self._built[build] = subjects, guard, shortcut
        return shortcut

    def release(self, subject: object) -> None:
        """Drop the shortcuts that would keep this alive."""
        self._built = {build: each for build, each in self._built.items() if subject not in each[0]}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FastPath, ()  # a copy of the model has other networks
