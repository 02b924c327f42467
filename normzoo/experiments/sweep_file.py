"""A wandb sweep file, read so that each trial gets the arguments that wandb's agent would give it."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.layers import ARM, to_text
from ..config.loading import SWEEPS, find_file
from ..config.values import as_number
from ..config.yaml_text import MAX_BYTES, parse_yaml
from ..data.draws import generator
from ..errors import UserError
from ..files import read_text
from ..names import suggest
from ..runs.comparison import Cell
from .study import MAX_TRIALS
from .sweep_parameters import Parameter, as_arguments, read_parameter

_ROUND_KEYS = ([ARM], ["config", ARM])  # of a comparison
_FOR_WANDB = ("description", "program", "metric", "metrics", "apiVersion", "kind")  # they change no local trial
_KEYS = ("name", "method", "command", "parameters", "run_cap", "project", "entity", *_FOR_WANDB)
_WANDB_ONLY = ("early_terminate", "controller", "job", "image_uri", "launch", "scheduler")
_ARGUMENT_MACROS = ("${args}", "${args_no_hyphens}", "${args_no_equals}")
# They change nothing for a trial of one process.
_PLAIN_LAUNCH = re.compile(
    r"\$\{(env|interpreter)\}|\S*python[\d.]*|\S*accelerate(\.commands\.launch)?|launch|-m|--module|-u|-q|--quiet"
    r"|--num[-_](processes|machines)[= ]1|--(mixed[-_]precision|dynamo[-_]backend)[= ]no"
    r"|--main[-_]process[-_]port[= ]\d+|--machine[-_]rank[= ]0|--gradient[-_]accumulation[-_]steps[= ]1"
)


@dataclass(frozen=True)
class SweepFile:
    path: Path
    name: str
    method: str
    run_cap: int | None
    fixed_arguments: list[str]  # the command's, then those of the parameters that have one value
    varied: list[Parameter]
    keys: list[str]  # of all its parameters

    @property
    def may_be_round(self) -> bool:
        return self.keys in _ROUND_KEYS

    def cells(self) -> list[Cell]:
        if self.method == "random" and self.run_cap is None:
            raise UserError(f"{self.path}: a random search needs run_cap, the number of trials.")
        if self.method == "grid" and (drawn := [p.key for p in self.varied if p.grid is None]):
            raise UserError(f"{self.path}: a grid needs a list of values for {drawn[0]}. Or use method: random.")
        grids = [parameter.grid or () for parameter in self.varied]
        size = min(math.prod(map(len, grids)) if self.method == "grid" else math.inf, self.run_cap or math.inf)
        if size > MAX_TRIALS:
            raise UserError(f"{self.path} has {size:,} trials, and the limit is {MAX_TRIALS:,}. Narrow it or split it.")
        rows: Iterator[Sequence[Any]]
        if self.method == "grid":
            rows = itertools.product(*(grid[: int(size)] for grid in grids))
        else:  # a draw depends on its key and number alone, so a higher run_cap only adds trials
            rows = ([p.draw(generator(0, number, p.key)) for p in self.varied] for number in itertools.count())
        keys = [parameter.key for parameter in self.varied]
        return [
            as_arguments(dict(zip(keys, row, strict=True)), str(self.path)) for row in itertools.islice(rows, int(size))
        ]


def read_sweep_file(source: str | Mapping[str, Any], origin: Path = Path("sweep")) -> SweepFile:
    """Reads a path, the name of a packaged sweep, or a mapping with a file's keys, which goes by `origin`."""
    path = origin if isinstance(source, Mapping) else find_file(source, Path.cwd(), SWEEPS, "sweep")
    tree = parse_yaml(to_text(source) if isinstance(source, Mapping) else read_text(path, MAX_BYTES), str(path))
    try:
        return _read(path, tree)
    except ValueError as error:
        raise UserError(f"{path}: {error}{'' if str(error).endswith(('.', '?')) else '.'}") from None


def _read(path: Path, tree: Any) -> SweepFile:
    if not isinstance(tree, dict) or not tree.keys() & {"method", "parameters"}:
        raise ValueError("this is no sweep file: it has neither method nor parameters. docs/compare.md has an example")
    for key in tree:
        if key in _WANDB_ONLY:
            raise ValueError(f"{key} needs wandb's server. Remove it, or use `wandb sweep` and `wandb agent`")
        if key not in _KEYS:
            raise ValueError(f"unknown key {key!r}.{suggest(key, _KEYS)}")
    method = tree.get("method")
    if method == "bayes":
        raise ValueError("method: bayes needs wandb's server. Run `wandb sweep` on this file, then `wandb agent`")
    if method not in ("grid", "random"):
        raise ValueError(f"method must be grid or random, not {method!r}.{suggest(method, ('grid', 'random'))}")
    run_cap = as_number(tree.get("run_cap"))
    if run_cap is not None and (not isinstance(run_cap, int) or run_cap < 1):
        raise ValueError(f"run_cap must be a whole number of trials, not {run_cap!r}")

    parameters = list(_parameters(tree.get("parameters"), ""))
    keys = [parameter.key for parameter in parameters]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"the parameter {repeated[0]} is repeated")
    fixed = [f"--log.{key}={tree[key]}" for key in ("project", "entity") if tree.get(key)]
    fixed += _trainer_arguments(tree["command"]) if "command" in tree else []
    # A comparison's round may have one trial, whose settings must not become those of the folder's others.
    varied = [parameter for parameter in parameters if not parameter.is_fixed or keys in _ROUND_KEYS]
    constants = as_arguments({p.key: (p.grid or ())[0] for p in parameters if p not in varied}, str(path))
    fixed += [f"--{key}={text}" for key, text in constants.items()]
    return SweepFile(path, str(tree.get("name") or path.stem), method, run_cap, fixed, varied, keys)


def _parameters(tree: Any, prefix: str) -> Iterator[Parameter]:
    if not isinstance(tree, dict) or not tree:
        raise ValueError("parameters must map config keys to their values, as in `optim.lr: {values: [1e-3, 1e-2]}`")
    for name, spec in tree.items():
        if isinstance(spec, dict) and list(spec) == ["parameters"]:
            yield from _parameters(spec["parameters"], f"{prefix}{name}.")
            continue
        try:
            yield read_parameter(prefix + name, spec)
        except ValueError as error:
            raise ValueError(f"the parameter {prefix}{name}: {error}") from None


def _trainer_arguments(command: Any) -> list[str]:
    if not isinstance(command, list):
        raise ValueError("command must be a list with one word in each item")
    command = [to_text(item) for item in command]  # wandb's agent makes a word of any item, such as [0.9, 0.95]
    words = [re.sub(r"\$\{envvar:(\w+)\}", lambda found: os.environ.get(found[1], found[1]), word) for word in command]
    programs = [i for i, word in enumerate(words) if word == "${program}" or Path(word).name in ("train.py", "normzoo")]
    if not programs:
        raise ValueError("command must run ${program}, train.py or `normzoo train`")
    launcher, arguments = words[: programs[0]], words[programs[0] + 1 :]
    for word in re.findall(r"--\S+ (?:\d+|no)\b|\S+", " ".join(launcher)):
        if not _PLAIN_LAUNCH.fullmatch(word):
            raise ValueError(
                f"the command's {word!r} cannot be applied: a local trial is one process, with no launcher. "
                "Remove it, or use `wandb agent`"
            )
    macros = [word for word in arguments if word.startswith("${")]
    if len(macros) != 1 or macros[0] not in _ARGUMENT_MACROS:
        raise ValueError("command must pass the parameters once, with ${args}")
    arguments.remove(macros[0])
    return arguments[1:] if arguments[:1] == ["train"] else arguments
