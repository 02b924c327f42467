"""One layer of settings, from a file or the command line, as dotted keys."""

import difflib
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import read_text
from ..models.options import OPTION_NAMES
from ..names import as_switch
from .schema import ALTERNATIVES, ARGUMENT_KEYS, CALLBACKS, KEYS, SECTIONS, TABLE_KEYS
from .values import is_null, listed
from .yaml_text import MAX_BYTES, parse_yaml

COMMAND_LINE = "the command line"
ARM = "arm"  # an override that holds several, so that a sweep can vary keys together
UNSET = "unset"  # takes back an inherited argument of the model or of a plug-in
Layer = dict[str, Any]

_SUGGESTED_KEYS = (
    *KEYS,
    "extends",
    *(f"model.{name}" for name in (*OPTION_NAMES, "drop_path_rate", "patch_size")),
)
_MAY_BE_EMPTY = ("model.global_pool",)


def packaged(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_layer(path: Path) -> Layer:
    return dict(parse_layer(read_text(path, MAX_BYTES), str(path)))


@functools.lru_cache(maxsize=64)  # a sweep reads its base for each trial
def parse_layer(text: str, origin: str) -> Layer:
    tree = parse_yaml(text, origin)
    if not isinstance(tree, dict):
        raise UserError(f"{origin}: expected `key: value` lines, such as `model: {{name: ...}}`.")
    if {"method", "parameters"} <= tree.keys():
        raise UserError(f"{origin} is a sweep file. Run it with `normzoo sweep` or `wandb sweep`.")
    return _flatten(list(tree.items()), origin)


def parse_overrides(arguments: Sequence[str], origin: str = COMMAND_LINE) -> Layer:
    """Reads `--a.b=v`, `--a.b v` and `a.b=v`. Of two values for one key, the later counts."""
    layer: Layer = {}
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        key, equals, text = argument.removeprefix("--").partition("=")
        if not equals:
            if not argument.startswith("--"):
                raise UserError(f"Cannot read the argument {argument!r}. Write --key=value, and A,B with no space.")
            if not remaining or remaining[0].startswith("--"):
                _check_key(key.replace("-", "_"), origin)
                raise UserError(f"{argument} needs a value, as in {argument}=true.")
            text = remaining.pop(0)
        # wandb's agent spells lists and dicts as Python does, which YAML's flow style covers.
        text = f"[{text[1:-1]}]" if re.fullmatch(r"\([\d\s.,e-]*\)", text) else text
        value = parse_yaml(text, f"{origin}, {key}") if text.startswith(("[", "{")) else text
        layer |= read_arm(value, origin) if key == ARM else _flatten([(key, value)], origin)
    _check_alternatives(layer, origin)
    return layer


def to_text(value: Any) -> str:
    """Returns a Python value as it would be typed in a file or on the command line."""

    def plain(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, Mapping | range) or hasattr(item, "tolist"):
            return dict(item) if isinstance(item, Mapping) else list(item) if isinstance(item, range) else item.tolist()
        raise UserError(
            f"A config holds names, numbers, lists and mappings, not {item!r}. Register a class, and name it."
        )

    text = json.dumps(value, ensure_ascii=False, default=plain)
    return json.loads(text) if text.startswith('"') else text


def as_overrides(overrides: Mapping[str, Any] | Sequence[str] | None) -> list[str]:
    """Returns a mapping of dotted keys or sections as command-line overrides, and such overrides as they are."""
    if isinstance(overrides, Mapping):
        return [f"--{key}={to_text(value)}" for key, value in overrides.items()]
    return [overrides] if isinstance(overrides, str) else list(overrides or ())


def as_texts(values: Mapping[str, Iterable[Any]]) -> dict[str, list[str]]:
    """Returns each key's values as they would be typed. A lone value counts as a list of one."""
    listed = {
        key: each if isinstance(each, Iterable) and not isinstance(each, str) else [each]
        for key, each in values.items()
    }
    return {key: [to_text(value) for value in each] for key, each in listed.items()}


def read_arm(value: Any, origin: str) -> Layer:
    if not isinstance(value, dict):
        raise UserError(f"{origin}: an arm maps config keys to values, as {{model.norm: dyt}} does; not {value!r}.")
    return _flatten(list(value.items()), origin)


def _flatten(items: list[tuple[str, Any]], origin: str) -> Layer:
    layer: Layer = {}
    for name, value in items:
        if name not in SECTIONS:
            entries = {name: value}
        elif isinstance(value, dict):
            entries = {f"{name}.{key}": item for key, item in value.items()}
        elif value == "" or is_null(value):
            entries = {}
        else:
            raise UserError(f"{origin}: {name} holds keys, not a value. Did you mean {name}.{_first_key(name)}?")
        for key in ARGUMENT_KEYS:
            if isinstance(entries.get(key), dict):  # an empty one clears those that are inherited
                entries |= {f"{key}.{name}": item for name, item in entries.pop(key).items()} or {key: "none"}
        for key, item in (pair for entry in entries.items() for pair in _spelt_out(*entry)):
            _check_key(key, origin)
            if key in layer:
                raise UserError(f"{origin}: the key {key} is repeated.")
            if item == "" and key not in _MAY_BE_EMPTY:
                raise UserError(f"{origin}: {key} has no value.")
            layer[key] = item
    _check_alternatives(layer, origin)
    return layer


def _spelt_out(spelling: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the key in its one spelling; for one of `TABLE_KEYS`, each key that it holds."""
    table = next((key for key in TABLE_KEYS if f"{spelling}.".startswith(f"{key}.")), None)
    if table is None:
        yield spelling.replace("-", "_"), value
    elif isinstance(value, dict) and value and not (table == CALLBACKS and spelling.count(".") > 2):
        yield from (pair for name, item in value.items() for pair in _spelt_out(f"{spelling}.{name}", item))
    elif spelling == table and (value in ({}, [], UNSET) or as_switch(value) is False):
        yield table, UNSET
    elif spelling == CALLBACKS and value != "":
        yield table, UNSET
        yield from (pair for name in listed(value) for pair in _spelt_out(f"{table}.{name}", "true"))
    elif table == CALLBACKS and spelling != table:
        name, dot, argument = spelling.removeprefix(f"{table}.").partition(".")
        if not dot:
            value = "true" if value in ({}, "") else UNSET if as_switch(value) is False else value
        yield f"{table}.{name.lower().replace('_', '-')}{dot}{argument.replace('-', '_')}", value
    else:
        yield spelling, value


def _first_key(section: str) -> str:
    return next(iter(SECTIONS[section].model_fields))


def _check_key(key: str, origin: str) -> None:
    parent, _, last = key.rpartition(".")
    if key.startswith(tuple(f"{table}." for table in TABLE_KEYS)):
        return
    if key in KEYS or key == "extends" or (parent in ("model", *ARGUMENT_KEYS) and re.fullmatch(r"\w+", last)):
        return
    elsewhere = [valid for valid in _SUGGESTED_KEYS if valid.rpartition(".")[2] == last]
    nearest = difflib.get_close_matches(key.lower(), elsewhere or _SUGGESTED_KEYS, n=1, cutoff=0 if elsewhere else 0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else "docs/config.md lists the keys."
    raise UserError(f"{origin}: unknown key {key!r}. {hint}")


def _check_alternatives(layer: Layer, origin: str) -> None:
    for group in ALTERNATIVES:
        given = [key for key in group if not is_null(layer.get(key))]
        if len(given) > 1:
            raise UserError(f"{origin}: {' and '.join(given)} say the same thing in two ways. Give one.")
