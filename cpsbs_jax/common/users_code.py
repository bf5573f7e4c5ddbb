"""A fingerprint of a user's code, so that an edit is never taken for the same work."""

import ast
import dis
import functools
import hashlib
import importlib.util
import inspect
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

from cpsbs_jax.common.plugins import import_function

_INSTALLED = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
_NOT_THE_USERS = [
    *(Path(name).resolve() for name in _INSTALLED),
    Path(__file__).resolve().parents[1],
]


class UsersCode:
    """Of each module:function, its file and every file of the user's that it imports.

    Of a function that is given as an object, also the values that it holds or refers to.
    """

    def __init__(self, functions: Iterable[object]):
        self.files: list[Path] = []
        self._parts: list[bytes] = []
        self._visited: dict[int, object] = {}  # it keeps them alive, so that no id is used twice
        for function in functions:
            if isinstance(function, str) and ":" in function:
                import_function(function)
                self._add_module(function.partition(":")[0], even_if_installed=True)
            elif not isinstance(function, str | None):
                self._add_value(function)

    @property
    def digest(self) -> str | None:
        """None if only built-in names were given."""
        return hashlib.sha256(b"\0".join(self._parts)).hexdigest() if self._parts else None

    def _add_module(self, name: str, even_if_installed: bool = False) -> None:
        # Looking for a module imports its parents, so a library's modules are not looked for.
        if name == "__main__" or not (even_if_installed or _is_users(name.partition(".")[0])):
            return
        file = next((place for place in _places(name) if place.is_file()), None)
        if file is None or file in self.files:
            return
        self.files.append(file)
        self._parts.append(file.read_bytes())
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        for imported in _imports(file, package) if file.suffix == ".py" else ():
            self._add_module(imported)

    def _add_value(self, value: object) -> None:
        self._parts.append(type(value).__qualname__.encode())
        if isinstance(value, ModuleType):
            self._parts.append(value.__name__.encode())
            self._add_module(value.__name__)
        elif isinstance(value, str | bytes | int | float | None):
            self._parts.append(repr(value).encode())
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            for part in self._parts_of(value):
                self._add_value(part)

    def _parts_of(self, value: object) -> Iterable[object]:
        if isinstance(value, Mapping):
            return [part for item in value.items() for part in item]
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, FunctionType):
            return self._parts_of_function(value)
        if isinstance(value, type):
            return self._parts_of_class(value)
        if hasattr(value, "tobytes"):  # an array, whose repr leaves out most of it
            return [hashlib.sha256(value.tobytes()).digest()]
        if hasattr(value, "__wrapped__"):  # under jit, a cache or staticmethod
            return [value.__wrapped__]
        if _is_users(type(value).__module__) and hasattr(value, "__dict__"):
            return type(value), vars(value)
        return [re.sub(" at 0x[0-9a-f]+", "", repr(value))]

    def _parts_of_function(self, function: FunctionType) -> list[object]:
        held = dict(inspect.getclosurevars(function).nonlocals)
        if not _is_users(function.__module__):
            return [function.__qualname__, held]
        self._add_module(function.__module__)
        for module in _names(function.__code__, "IMPORT_NAME"):
            self._add_module(module)
        # A variable that the function sets itself, such as a model that it loads, is no setting.
        sets = set(_names(function.__code__, "STORE_GLOBAL", "STORE_DEREF"))
        reads = {n: function.__globals__.get(n) for n in _names(function.__code__, "LOAD_GLOBAL")}
        settings = {name: value for name, value in (held | reads).items() if name not in sets}
        return [function.__code__, function.__defaults__, function.__kwdefaults__, settings]

    def _parts_of_class(self, kind: type) -> list[object]:
        if not _is_users(kind.__module__):
            return [kind.__qualname__]
        self._add_module(kind.__module__)
        members = [
            member
            for name, member in vars(kind).items()
            if name == "__call__" or not name.startswith("__")
        ]
        return [kind.__bases__, members]


def _places(module: str) -> list[Path]:
    """A module's file, or a package's folders too."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):  # it names a function, or a module that is not there
        return []
    if spec is None:
        return []
    places: Iterable[str | None] = spec.submodule_search_locations or []
    places = [spec.origin] if spec.has_location else places
    return [Path(place).resolve() for place in places if place]


@functools.lru_cache(maxsize=1024)
def _is_installed(place: Path) -> bool:
    return any(place.is_relative_to(folder) for folder in _NOT_THE_USERS)


def _is_users(module: str | None) -> bool:
    if module in ("__main__", None):
        return True
    top = str(module).partition(".")[0]
    return top not in sys.stdlib_module_names and not all(map(_is_installed, _places(top)))


def _imports(file: Path, package: str) -> Iterator[str]:
    """Every module that the file's imports could name, inside its functions too."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (module for alias in node.names for module in _with_parents(alias.name))
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from _with_parents(base)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _with_parents(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _names(code: CodeType, *operations: str) -> list[str]:
    """What these operations act on, in the code and in the functions inside it."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return names + [name for each in inner for name in _names(each, *operations)]
