"""Names as people type them: registries, suggestions and switch words."""

import difflib
import inspect
import logging
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, Generic, TypeVar

from .errors import OptionError

T = TypeVar("T")
Plugin = TypeVar("Plugin")

ON_WORDS = ("true", "yes", "on")
OFF_WORDS = ("false", "no", "off", "none", "null")


def skeleton(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).lower()


def suggest(name: object, valid: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest valid name, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(str(name).lower(), list(valid), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def as_switch(value: object) -> bool | None:
    """Returns the boolean that a value spells, or None if it spells neither."""
    word = str(value).strip().lower()
    return True if word in ON_WORDS else False if word in OFF_WORDS else None


def choose(what: str, value: object, valid: Iterable[str], hint: str = "") -> str:
    """Returns the valid name that `value` spells, whatever its case, hyphens and underscores."""
    names = {skeleton(name): name for name in valid}
    if skeleton(str(value)) in names:
        return names[skeleton(str(value))]
    if "none" in names and as_switch(value) is False:
        return "none"
    listed = ", ".join(name or "''" for name in names.values())
    raise OptionError(f"Unknown {what} {value!r}.{suggest(value, names.values())} Valid: {listed}.{hint}", what)


class Registry(Generic[T]):
    """Entries by name, in the order of registration. Each is a class or function, or has one as its `plugin`."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.hint = f" Your own {what} exists once its module has been imported, as by --imports=mine.py."
        self.entries: dict[str, T] = {}
        self._sealed: dict[str, T] = {}
        self._yielding: Collection[str] = ()
        REGISTRIES[what] = self

    def register(self, name: str, entry_for: Callable[[Any], T] = lambda plugin: plugin) -> Callable[[Plugin], Plugin]:
        """Returns the decorator that a `register_*` function returns. `entry_for` checks or wraps what it decorates."""
        if callable(name):  # used without its name, the decorator would register nothing
            raise ValueError(f'Give the {self.what} a name, as in @normzoo.register_{self.what}("mine").')
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]*", name):
            raise ValueError(f"A {self.what} needs a name of letters, digits, '.', '-' and '_', not {name!r}.")

        def decorate(plugin: Plugin) -> Plugin:
            self.add(name, entry_for(plugin))
            return plugin

        return decorate

    def add(self, name: str, entry: T) -> None:
        if name not in self.entries and (as_switch(name) is not None or name == "auto") and self._sealed:
            raise ValueError(f"{name!r} is a reserved word; choose another name for the {self.what}.")
        for known, old in self.entries.items():
            # A notebook cell that is run again defines the same thing anew, and may replace it.
            redefined = known == name and not self.is_built_in(known) and _origin(old) == _origin(entry)
            if skeleton(known) != skeleton(name) or redefined:
                continue
            if not (self.is_built_in(known) and known in self._yielding):
                raise ValueError(f"The {self.what} {known!r} is already registered; choose another name.")
            logging.getLogger("normzoo").warning("Your %s %r hides the built-in %r.", self.what, name, known)
        self.entries[name] = entry

    def seal(self, yielding: Collection[str] = ()) -> None:
        """Marks the present entries as built in. A user's plug-in may take the names in `yielding`, and no others."""
        self._sealed, self._yielding = dict(self.entries), yielding

    def names(self) -> list[str]:
        return list(self.entries)

    def is_built_in(self, name: str | None) -> bool:
        return name in self._sealed and self.entries[name] is self._sealed[name]

    def added(self) -> dict[str, T]:
        """Returns the entries that are not built in."""
        return {name: entry for name, entry in self.entries.items() if not self.is_built_in(name)}

    def summary(self, name: str) -> str:
        """Returns the first line of the entry's docstring."""
        return inspect.cleandoc(plugin_of(self[name]).__doc__ or "").partition("\n")[0]

    def resolve(self, name: object) -> str:
        return choose(self.what, name, self.entries, self.hint)

    def __getitem__(self, name: str) -> T:
        return self.entries[name if name in self.entries else self.resolve(name)]


REGISTRIES: dict[str, Registry[Any]] = {}


def plugin_of(entry: object) -> Any:
    """Returns the class or function that was registered."""
    return getattr(entry, "plugin", None) or entry


def _origin(entry: object) -> tuple[object, object]:
    plugin = plugin_of(entry)
    inner = getattr(plugin, "func", plugin)  # of a functools.partial
    return getattr(inner, "__module__", None), getattr(inner, "__qualname__", id(inner))
