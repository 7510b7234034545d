"""Finds everything mutable that a model and its loss can reach.

The walk goes through containers and attributes, and through the user's own code: closures, the globals
that it names, default arguments, classes and modules. A library's code is not followed, since its globals
are caches and registries. Of the user's modules and plain objects, only what reachable code names is
followed: a trainer whose method is the loss also holds data sets, and flags that other threads set.
"""

import abc
import contextlib
import enum
import functools
import gc
import io
import itertools
import random
import sys
import weakref
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from types import (
    BuiltinMethodType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, Generic

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from dpcheck_engine._base import internals
from dpcheck_engine._base.authors import author_of_class, author_of_module, names_in, package_of
from dpcheck_engine._base.nested import ATOMS
from dpcheck_engine._base.source import author_of, code_of
from dpcheck_engine._base.tables import (
    STANDARD_HOLDERS,
    Held,
    Owner,
    Table,
    attribute_view,
    attributes_of,
    cell_view,
    class_view,
    defaults_view,
    entries_of,
    globals_view,
    is_handle,
    items_of,
    list_view,
)

# Longer containers are mostly vocabularies and data sets, so their entries wait until all else is found.
LONGEST_SEARCHED_FIRST = 1_000
MOST_OBJECTS = 20_000
# A library's object may point at a whole program, so only this many are followed in a row.
LIBRARY_DEPTH = 3

_REFLECTION = frozenset(
    [
        "getattr",
        "setattr",
        "vars",
        "__dict__",
        "__getattribute__",
        "__setattr__",
        "attrgetter",
        "methodcaller",
    ]
)
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_MODULE_OWN = frozenset({"__builtins__", "__loader__", "__spec__", "__warningregistry__"})


class Unwalked:
    """For the machinery around a step, which the loss can reach by way of a framework and never reads."""


class Reach:
    """What the walk found, each thing once, under the name by which it was first met.

    Attributes:
        empty_tables: Dicts with no entry, as (prefix, key, dict, owner). Each module has a dozen.
        containers: The dicts, lists, tuples and sets. A name below one holds a key, which may be data.
        generators: Python's, NumPy's and torch's random generators.
        iterators: Each table and key that holds an iterator whose state cannot be read.
        loose_iterators: Those that were met elsewhere, as in a tuple.
        cut_short_at: The name at which the walk ran out of objects that it may visit.
        is_partial: Whether the walk stopped at an object, which the loss may still read.
    """

    def __init__(self, model: nn.Module, loss_fn: object, records: object = None) -> None:
        self.tables: list[Table] = []
        self.empty_tables: list[tuple[str, Any, Any, Owner]] = []
        self.tensors: list[Held] = []
        self.collections: list[Held] = []
        self.containers: list[Held] = []
        self.arrays: list[Held] = []
        self.generators: list[Any] = []
        self.iterators: list[tuple[Table, Any]] = []
        self.loose_iterators: list[Held] = []
        self.cut_short_at: str | None = None
        self.is_partial = False
        self._long: list[tuple[str, Any, Owner, int]] = []
        self._visits_left = MOST_OBJECTS
        self._seen: dict[int, Any] = {id(records): records}
        # The model's own comes first, so that what the loss reaches too is known as the model's.
        self._inside: deque[tuple[str, Any, Owner, int]] = deque()
        self._outside: deque[tuple[str, Any, Owner, int]] = deque()
        self._globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._named_only: list[tuple[Table, dict[str, Any]]] = []
        self._classes: set[type] = set()
        self._modules: list[ModuleType] = []
        self._attribute_names: set[str] = set()
        # The user's own package may be installed, as a library is.
        code = code_of(loss_fn)
        installed = code is not None and author_of(code.co_filename) == "library"
        self._own_package = package_of(getattr(loss_fn, "func", loss_fn)) if installed else None

        roots = [("", model)]
        if isinstance(criterion := getattr(loss_fn, "__self__", loss_fn), nn.Module):
            roots.append(("loss_fn", criterion))
        for prefix, root in roots:
            for name, module in root.named_modules(prefix=prefix):
                self._push(name, module, Owner.ATTRIBUTE)
        self._children = set(self._seen)
        for name, module, owner, _ in list(self._inside):
            self._add_registries(f"{name}." if name else "", module, owner, saved=True)
        self._push("loss_fn", loss_fn, Owner.OUTSIDE)
        self._walk()

    def _walk(self) -> None:
        self._visit_all(unlimited=(Reach._module, Reach._tensor))
        for prefix, container, owner, depth in self._long:
            is_dict = isinstance(container, dict)
            if ATOMS.issuperset(map(type, dict.values(container) if is_dict else container)):
                continue
            entries = entries_of(container).items() if is_dict else enumerate(container)
            mutable = ((key, value) for key, value in entries if type(value) not in ATOMS)
            some = list(itertools.islice(mutable, self._visits_left + 1))
            if is_dict or type(container) is list:
                self._follow(
                    Table(prefix, container if is_dict else list_view(container), owner), depth, some
                )
            else:
                for key, value in some:
                    self._push(f"{prefix}{key}", value, owner, depth)
            self._visit_all(unlimited=())
        for table, waiting in self._named_only:
            if waiting and isinstance(table.live, dict):
                table = table._replace(live=globals_view(table.live, self._attribute_names))
            self._add_table(table, None)
        for variables, names in self._globals.values():
            self._add_table(Table("", globals_view(variables, names), Owner.OUTSIDE), None)

    def _visit_all(self, *, unlimited: tuple[Any, ...]) -> None:
        while self._inside or self._outside:
            name, value, owner, depth = (self._inside or self._outside).popleft()
            kind: type = type(value)
            visit = _visitor(kind)
            if visit in unlimited:
                visit(self, name, value, owner, depth)
            elif not self._visits_left:
                self.cut_short_at, self.is_partial = self.cut_short_at or name, True
            else:
                self._visits_left -= 1
                visit(self, name, value, owner, depth)
            if not self._inside and not self._outside:
                self._follow_names()

    def _follow_names(self) -> None:
        names = self._attribute_names
        is_reflective = not names.isdisjoint(_REFLECTION)
        for module in self._modules:
            self._name_globals(
                vars(module), names | ({*vars(module)} - _MODULE_OWN if is_reflective else set())
            )
        for table, waiting in self._named_only:
            for key in [key for key in waiting if is_reflective or key in names]:
                self._push(f"{table.prefix}{key}", waiting.pop(key), table.owner)

    def _push(self, name: str, value: Any, owner: Owner, depth: int = LIBRARY_DEPTH) -> None:
        if type(value) not in ATOMS and id(value) not in self._seen:
            self._seen[id(value)] = value
            (self._inside if owner else self._outside).append((name, value, owner, depth))

    def _add_table(self, table: Table, depth: int | None) -> None:
        """Note a table, and follow its entries unless `depth` is None."""
        self.tables.append(table)
        prefix, live, owner, owners = table
        self._seen[id(live)] = live
        if type(live) is dict and not live:
            return
        if isinstance(live, dict) and len(live) > LONGEST_SEARCHED_FIRST and not owners:
            self._long.append((prefix, live, owner, depth or 0))
        else:
            self._follow(table, depth)

    def _follow(self, table: Table, depth: int | None, some: list[Any] | None = None) -> None:
        prefix, live, owner, owners = table
        seen, of_hooks = self._seen, min(owner, Owner.ATTRIBUTE)
        for key, value in some or entries_of(live).items():
            kind: type = type(value)
            if kind in ATOMS:
                continue
            if kind is OrderedDict and not value and "hook" in str(key):
                if id(value) not in seen:
                    seen[id(value)] = value
                    self.empty_tables.append((prefix, key, value, of_hooks))
            elif _visitor(kind) is Reach._iterator:
                self.iterators.append((table, key))
            elif depth is not None and id(value) not in seen:
                self._push(f"{prefix}{key}", value, owners(key) if owners else owner, depth)

    def _add_registries(self, prefix: str, module: nn.Module, owner: Owner, *, saved: bool) -> None:
        parameters, buffers, children, unsaved = internals.registries(module)

        def owners(key: str) -> Owner:
            if not saved or (key not in parameters and key not in buffers):
                return owner
            return Owner.UNSAVED_BUFFER if key in unsaved else Owner.STATE_DICT

        if isinstance(module, torch.jit.ScriptModule):
            view = attribute_view(module, internals.script_attributes(module))
            self._add_table(Table(prefix, view, owner, owners), LIBRARY_DEPTH)
            for name, child in module.named_children():
                self._push(f"{prefix}{name}", child, owner)
        else:
            for registry in (parameters, buffers, children):
                self._add_table(Table(prefix, registry, owner, owners), LIBRARY_DEPTH)

    def _module(self, name: str, module: nn.Module, owner: Owner, depth: int) -> None:
        prefix, owner = f"{name}." if name else "", min(owner, Owner.ATTRIBUTE)
        if id(module) not in self._children:
            self._add_registries(prefix, module, owner, saved=False)
        self._add_table(Table(prefix, vars(module), owner), LIBRARY_DEPTH)
        self._push(type(module).__name__, type(module), Owner.OUTSIDE)

    def _tensor(self, name: str, tensor: Tensor, owner: Owner, depth: int) -> None:
        if not nn.parameter.is_lazy(tensor):
            self.tensors.append(Held(name, tensor, owner))
            self._add_table(Table(f"{name}.", vars(tensor), min(owner, Owner.ATTRIBUTE)), depth)

    def _array(self, name: str, value: Any, owner: Owner, depth: int) -> None:
        if not hasattr(value, "filename"):  # One that maps a file is a file.
            self.arrays.append(Held(name, value, owner))
        if getattr(value, "dtype", None) == "O":
            self._long.append((f"{name}.", value.reshape(-1), owner, depth))

    def _generator(self, name: str, value: Any, owner: Owner, depth: int) -> None:
        self.generators.append(value)

    def _iterator(self, name: str, value: Any, owner: Owner, depth: int) -> None:
        self.loose_iterators.append(Held(name, value, owner))

    def _container(self, name: str, value: Any, owner: Owner, depth: int) -> None:
        self.containers.append(Held(name, value, owner))
        if isinstance(value, dict):
            self._add_table(Table(f"{name}.", value, owner), depth)
        else:
            if not isinstance(value, (tuple, frozenset)):
                self.collections.append(Held(name, value, owner))
            if len(value) > LONGEST_SEARCHED_FIRST:
                self._long.append((f"{name}.", value, owner, depth))
            elif type(value) is list:
                self._follow(Table(f"{name}.", list_view(value), owner), depth)
            else:
                for index, item in enumerate(items_of(value)):
                    if type(item) not in ATOMS:
                        self._push(f"{name}.{index}", item, owner, depth)
        if type(value).__module__ not in ("builtins", "collections"):
            self._object(name, value, owner, depth)

    def _object(self, name: str, value: Any, owner: Owner, depth: int) -> None:
        tables = attributes_of(value)
        if not owner and self._is_plain(type(value)):
            self._class_members(type(value))
            self._named_only += [(Table(f"{name}.", each, owner), dict(each.items())) for each in tables]
            return
        self.is_partial |= package_of(type(value)) == "dpcheck_engine"
        if self._is_users(type(value)):
            depth = LIBRARY_DEPTH
            self._push(type(value).__name__, type(value), Owner.OUTSIDE)
        elif not isinstance(value, STANDARD_HOLDERS):
            # A writer, a connection or a worker pool must not be rolled back.
            values = (each for table in tables for _, each in list(table.items()))
            if (depth := depth - 1) < 0 or any(map(is_handle, map(type, values))):
                self.is_partial |= bool(tables)
                return
        for table in tables:
            self._add_table(Table(f"{name}.", table, owner), depth)

    def _function(self, name: str, function: FunctionType, owner: Owner, depth: int) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if author_of(code.co_filename) != "user" and package_of(function) != self._own_package:
            # A decorator's own state is the library's, and what it wraps may be the user's.
            for wrapped in filter(callable, cell_view(function, cells).read().values()):
                self._push(name, wrapped, Owner.OUTSIDE, 0)
            return
        if cells := {key: cell for key, cell in cells.items() if id(cell) not in self._seen}:
            self._seen.update({id(cell): cell for cell in cells.values()})
            self._add_table(Table("", cell_view(function, cells), Owner.OUTSIDE), LIBRARY_DEPTH)
        own = function.__name__
        self._add_table(Table(f"{own}.", vars(function), Owner.OUTSIDE), LIBRARY_DEPTH)
        if function.__defaults__ or function.__kwdefaults__:
            self._follow(Table("", defaults_view(function), Owner.OUTSIDE), LIBRARY_DEPTH)
        names = names_in(code)
        self._attribute_names |= names.attributes
        self._name_globals(function.__globals__, names.globals)
        for module in names.imports:
            self._push(module, sys.modules.get(module), Owner.OUTSIDE)

    def _name_globals(self, table: dict[str, Any], names: Collection[str]) -> None:
        known = self._globals.setdefault(id(table), (table, set()))[1]
        for name in sorted(set(names) - known):
            known.add(name)
            self._push(name, table.get(name), Owner.OUTSIDE)

    def _wrapper(self, name: str, value: Any, owner: Owner, depth: int) -> None:
        """A method, a partial, a property or the like."""
        for key in ("__self__", "__func__", "__wrapped__", "func", "args", "keywords", "fget", "fset"):
            self._push(name, getattr(value, key, None), Owner.OUTSIDE)

    def _cache(self, name: str, cached: Any, owner: Owner, depth: int) -> None:
        """A cache's entries cannot be undone, but the objects in it can be put back."""
        self._push(name, cached.__wrapped__, Owner.OUTSIDE)
        if author_of_module(str(cached.__module__)) == "user":
            parts = [part for part in gc.get_referents(cached) if part is not vars(cached)]
            # With a limit, it lists its results. Without one, they are in a dict of its own.
            if cached.cache_parameters()["maxsize"] is None:
                parts = [each for part in parts if type(part) is dict for each in part.values()]
            self._long.append((f"{name}.", parts, Owner.OUTSIDE, depth))

    def _weak(self, name: str, value: Any, owner: Owner, depth: int) -> None:
        # A proxy gives its object away only as the owner of a method.
        with contextlib.suppress(AttributeError, ReferenceError):
            referent = value.__repr__.__self__ if type(value) in weakref.ProxyTypes else value()
            self._push(name, referent, Owner.OUTSIDE, depth)

    def _class(self, name: str, kind: type, owner: Owner, depth: int) -> None:
        if self._is_users(kind):
            self._class_members(kind)
            # Its constructor may run, and a library's base class may call any of its methods.
            bases = filter(self._is_users, kind.__mro__)
            for key, member in (item for base in bases for item in vars(base).items()):
                if key in _CONSTRUCTORS or not (key.startswith("__") or self._is_plain(kind)):
                    self._push(f"{kind.__name__}.{key}", member, Owner.OUTSIDE)

    def _class_members(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._classes and self._is_users(base):
                self._classes.add(base)
                view = class_view(base)
                self._named_only.append((Table(f"{base.__name__}.", view, Owner.OUTSIDE), view.read()))
                for key, member in vars(base).items():
                    if key.startswith("__") and isinstance(member, FunctionType) and key not in _CONSTRUCTORS:
                        self._push(key, member, Owner.OUTSIDE)

    def _python_module(self, name: str, module: ModuleType, owner: Owner, depth: int) -> None:
        if (
            author_of_module(module.__name__) == "user"
            or module.__name__.partition(".")[0] == self._own_package
        ):
            self._modules.append(module)

    def _nothing(self, name: str, value: Any, owner: Owner, depth: int) -> None:
        """The records are no state: a loss must read them from its batch alone."""

    def _is_plain(self, kind: type) -> bool:
        """Tell whether all the code that knows its attributes is the user's."""
        bases = (base for base in kind.__mro__ if base not in (object, abc.ABC, Generic))
        return kind is not object and all(map(self._is_users, bases))

    def _is_users(self, kind: type) -> bool:
        return author_of_class(kind) == "user" or package_of(kind) == self._own_package


@functools.lru_cache(maxsize=4096)
def _visitor(kind: type) -> Callable[[Reach, str, Any, Owner, int], None]:
    numpy, numpy_random = sys.modules.get("numpy"), sys.modules.get("numpy.random")
    generators = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    wrappers = (
        MethodType,
        BuiltinMethodType,
        MethodWrapperType,
        functools.partial,
        staticmethod,
        classmethod,
        property,
    )
    kinds: Any
    for kinds, visit in (
        (nn.Module, Reach._module),
        (Tensor, Reach._tensor),
        ((dict, list, tuple, set, frozenset, deque), Reach._container),
        ((bytearray, array, *([numpy.ndarray] if numpy else ())), Reach._array),
        ((Dataset, DataLoader, Unwalked, io.IOBase, random.SystemRandom, enum.Enum), Reach._nothing),
        ((random.Random, torch.Generator, *generators), Reach._generator),
        (FunctionType, Reach._function),
        ((*wrappers, functools.cached_property), Reach._wrapper),
        (type(_visitor), Reach._cache),
        ((weakref.ref, *weakref.ProxyTypes), Reach._weak),
        (type, Reach._class),
        (ModuleType, Reach._python_module),
    ):
        if issubclass(kind, kinds):
            return visit
    return Reach._iterator if hasattr(kind, "__next__") and author_of_class(kind) != "user" else Reach._object
