"""Passes what a stand-in does not offer on to the real package, where there is one."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, wraps
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, NoReturn, TypeVar, cast

FOLDER = Path(__file__).with_name("modules")
Function = TypeVar("Function", bound=Callable[..., Any])


class NotOffered(NotImplementedError, AttributeError):
    """Also an AttributeError, so that `hasattr` can be asked."""


def refuse(name: str) -> NoReturn:
    raise NotOffered(f"{name} is not offered by warpsmith.compat")


def refuse_given(**arguments: object) -> None:
    """For the arguments of later releases, which change nothing while they are None or zero."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, int | float) and value == 0):
            refuse(f"the argument {name}")


class Upstream:
    """The real package of a name. It is imported under another name, at its first use.

    Args:
        bundled: Where an engine keeps its own copy, which serves if none is installed.
    """

    def __init__(self, name: str, bundled: str = "") -> None:
        self._name, self._bundled = name, bundled
        self._module: ModuleType | None = None
        self._absence: str | None = None
        self._settings: dict[str, tuple[object, ...]] = {}
        sys.meta_path.append(self)

    def find(self, path: str) -> Any:
        """What the real package has at such a path as "utils.math.align", or None."""
        found = self._load()
        for part in path.split("."):
            found = getattr(found, part, None)
        return found

    def tell(self, setter: str, *values: object) -> None:
        """Gives the real package a setting too: now, or once it is imported."""
        self._settings[setter] = values
        if self._module is not None and (function := self.find(setter)) is not None:
            function(*values)

    def missing(self, path: str, known: Collection[str] = ()) -> Any:
        """For `__getattr__`. Without the real package, a `known` name fails at its call."""
        name = path.rpartition(".")[2]
        is_special = name.startswith("__") and name != "__version__"
        if not is_special and (found := self.find(path)) is not None:
            return found
        message = f"{self._name}.{path} is not offered by warpsmith.compat"
        if self._absence is not None:
            message += f", and {self._absence}"

        def fail(*_: object, **__: object) -> NoReturn:
            raise NotOffered(message)

        # A class, as programs also name these in annotations.
        return type(name, (), {"__new__": fail}) if name in known else fail()

    def or_else(self, function: Function) -> Function:
        """Makes a call that `function` refuses go to its namesake. A refusal launches nothing."""

        @wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            try:
                return function(*arguments, **named)
            except (NotOffered, ValueError):
                if (real := self.find(function.__name__)) is None:
                    raise
            return real(*arguments, **named)

        return cast(Function, call)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Python asks this last, so only for submodules that the stand-in lacks."""
        package, _, rest = name.partition(".")
        if package != self._name or not rest or (real := self._load()) is None:
            return None
        theirs = f"{real.__name__}.{rest}"
        if theirs not in sys.modules and importlib.util.find_spec(theirs) is None:
            return None
        return ModuleSpec(name, cast(Any, self), loader_state=theirs)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        theirs = cast(ModuleSpec, module.__spec__).loader_state
        sys.modules[module.__name__] = importlib.import_module(theirs)

    def _load(self) -> ModuleType | None:
        if self._module is None and self._absence is None:
            try:
                self._import()
            # Such a package compiles or probes the machine as it is imported.
            except Exception as failure:
                self._module, self._absence = None, f"the real package failed: {failure!r}"
            for setter, values in list(self._settings.items()):
                self.tell(setter, *values)
        return self._module

    def _import(self) -> None:
        others = [path for path in sys.path if Path(path).resolve() != FOLDER.resolve()]
        found = PathFinder.find_spec(self._name, others)
        if found is not None and found.origin is not None:
            alias = f"_real_{self._name}"
            spec = cast(Any, importlib.util.spec_from_file_location(alias, found.origin))
            # Set first, as the package may import its own submodules by the stand-in's name.
            self._module = sys.modules[alias] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(self._module)
        elif self._bundled.partition(".")[0] in sys.modules:
            self._module = importlib.import_module(self._bundled)
        else:
            self._absence = "the real package is not installed"


DEEP_GEMM = Upstream("deep_gemm", bundled="vllm.third_party.deep_gemm")
DEEP_EP = Upstream("deep_ep")


class _StandInClass(type):
    def __getattr__(cls, name: str) -> Any:
        stand_in = cast(type[StandIn], cls)
        return stand_in._upstream.missing(f"{cls.__name__}.{name}")


class StandIn(metaclass=_StandInClass):
    """A method that a subclass lacks runs on a real object, made at the first such call."""

    _upstream: ClassVar[Upstream] = DEEP_EP
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        made = super().__new__(cls)
        made._arguments = arguments, named
        return made

    @cached_property
    def _real(self) -> Any:
        return self._upstream.find(type(self).__name__)(*self._arguments[0], **self._arguments[1])

    def __getattr__(self, name: str) -> Any:
        found = getattr(type(self), name)
        if isinstance(found, type) or not callable(found):
            return found
        return lambda *arguments, **named: getattr(self._real, name)(*arguments, **named)

    def _destroy_real(self) -> None:
        if (real := vars(self).pop("_real", None)) is not None:
            real.destroy()


def or_real(method: Function) -> Function:
    """As `Upstream.or_else`, for a stand-in's method. Every rank must refuse alike."""

    @wraps(method)
    def call(self: StandIn, *arguments: Any, **named: Any) -> Any:
        try:
            return method(self, *arguments, **named)
        except NotOffered:
            if self._upstream.find(f"{type(self).__name__}.{method.__name__}") is None:
                raise
        return getattr(self._real, method.__name__)(*arguments, **named)

    return cast(Function, call)
