"""Times normzoo on this machine's GPU or CPU, and prints a table. docs/measured/speed.csv is its --out.

    NORMZOO_DATA=... python scripts/benchmark.py [ROW ...] [--timm CHECKOUT] [--key=value ...]

A ROW is the start of a row's name, or a pattern: `step/vit`, `method`, `command/*/small`. Config overrides, such as
--train.precision=fp32, apply to the rows `step`, `trainer` and `method`. On one thread of a CPU, these count CPU time.
"""

import argparse
import contextlib
import fnmatch
import functools
import importlib
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from measuring import TrainingProcess, median_ratio, quickest, seconds_of, time_in_turns, warm_up
from stepping import BareStep, Trainer, has_attention, is_one_core, twin

from normzoo import cli
from normzoo.config.loading import load_config
from normzoo.training.setup import hardware
from normzoo.training.setup.resolve import Plan, resolve

ON_GPU = hardware.device_type() == "cuda"
COLUMNS = ["row", "seconds", "against", "their_seconds", "ratio", "note"]
NORMZOO = [sys.executable, "-m", "normzoo"]


def _transformer(recipe: str, name: str, width: int, heads: int, depth: int, batch: int) -> str:
    sizes = f"--model.embed_dim={width} --model.num_heads={heads} --model.depth={depth} --train.batch_size={batch}"
    return f"{recipe} --model.name={name} --model.patch_size=4 {sizes}"


_vit = functools.partial(_transformer, "cifar10", "vit_tiny_patch16_224_nz")
_cait = functools.partial(_transformer, "cifar10", "cait_xxs24_224_nz")
_dit = functools.partial(_transformer, "dit_cifar10", "dit_s_2_nz")
_CONVNEXT = "cifar10 --model.name=convnext_atto_nz"
# A recipe and its overrides.
MODELS = {
    "vit/small": _vit(64, 2, 6, 32),
    "vit/medium": _vit(128, 2, 8, 96),
    "vit/large": "vit_cifar10" if ON_GPU else _vit(192, 3, 6, 128),
    "cait/small": _cait(64, 2, 6, 32),
    "cait/large": "cait_s24" if ON_GPU else _cait(192, 4, 6, 128),
    "convnext/small": f"{_CONVNEXT} --model.patch_size=4 --train.batch_size=32",
    "convnext/large": f"{_CONVNEXT} --model.patch_size=2 --train.batch_size={1024 if ON_GPU else 128}",
    "dit/small": _dit(64, 2, 6, 32),
    "dit/large": "dit_cifar10" if ON_GPU else _dit(192, 3, 6, 128),
    "comparison": "ablation --train.threads=1",
}
MODES = {"": ""}  # a CPU's is whatever `auto` chooses
if ON_GPU:
    MODES = {
        "/eager": "--train.compile=false --train.graph=false",
        "/compiled": "--train.compile=true --train.graph=false",
        "/graph": "--train.compile=false --train.graph=true",
        "/compiled-graph": "--train.compile=true --train.graph=true",
    }

METHOD_BASE = f"{_vit(192, 3, 12, 256 if ON_GPU else 16)} --train.threads=1 --train.compile=false"
SCHEMES = ("hyper-connections", "mhc", "attn-residuals", "block-attn-residuals")
PRESETS = ("rmsnorm", "dyt", "siamese-norm", "keel", "hybrid-norm", "gated-attention", "sigma-reparam", "modern-vit")

# Each command at a small and a large size. OUT is a new folder, and the other capitals are runs from RUNS.
_QUIET = "--log.wandb=disabled"
_SMALL = f"--config=quickstart --train.steps=30 {_QUIET}"
_LARGE = f"--config={_vit(192, 3, 6, 128)} --train.steps=20 --data.val_size=1000 {_QUIET}"
_FAILING = f"--config=quickstart --optim.lr=0.3 --model.placement=post --train.steps=60 {_QUIET}"
RUNS = {
    "SMALL": _SMALL,
    "LARGE": _LARGE,
    "DIT": f"--config=dit_digits --train.steps=2 --diffusion.grid_per_class=0 {_QUIET}",
    "FAILED": _FAILING,
}
SWEEP = f"""
method: grid
command: [train.py, {", ".join(_SMALL.split())}, "${{args}}"]
parameters: {{optim.lr: {{values: [1.0e-3, 3.0e-3]}}, seed: {{values: SEEDS}}}}
"""
COMMANDS = {
    "train": (f"{_SMALL} --out=OUT", f"{_LARGE} --out=OUT"),
    "eval": ("SMALL", "LARGE --data.val_size=2000"),
    "sample": ("DIT --count=10 --out=OUT", "DIT --count=200 --out=OUT"),
    "inspect": ("--config=quickstart --out=OUT", "--config=vit_cifar10 --out=OUT"),
    "sweep": ("sweep-1.yaml --out=OUT", "sweep-12.yaml --out=OUT"),
    "compare": (
        f"{_SMALL} --vary=model.norm=layernorm,dyt --out=OUT",
        f"{_SMALL} --vary=model.norm=layernorm,dyt --vary=model.placement=pre,post --out=OUT",
    ),
    "diagnose": ("FAILED --budget=2", "FAILED --budget=8"),
    "report": ("SMALL --out=OUT.html", "SMALL LARGE FAILED --out=OUT.html"),
    "list": ("norms", "models"),
}

# As cifar10.yaml, but for its shift, which timm lacks.
TIMM_RECIPE = (
    "--dataset torch/cifar10 --num-classes 10 --img-size 32 --scale 1 1 --ratio 1 1 --smoothing 0.1 --aa rand-m9-inc1 "
    "--mixup 0.8 --cutmix 1 --reprob 0.25 --remode pixel --opt adamw --opt-kwargs fused=True --lr 5e-4 --clip-grad 1 "
    "--weight-decay 0.05 --epochs 1000 --val-interval 1000"
)
# torchvision refuses a copy of CIFAR-10 in another order.
TIMM_PROGRAM = (
    "import runpy, sys, torchvision; torchvision.datasets.cifar.check_integrity = lambda *arguments: True; "
    "sys.path.insert(0, sys.argv.pop(1)); runpy.run_path(sys.path[0] + '/train.py', run_name='__main__')"
)
LOG_EVERY = 10 if ON_GPU else 1


class Line(NamedTuple):
    suffix: str  # of the row's name
    times: Sequence[float]  # in each turn
    against: str
    their_times: Sequence[float]
    note: str = ""


Row = Callable[[argparse.Namespace], Iterator[Line]]


def _trainer(words: str, args: argparse.Namespace) -> Trainer:
    recipe, *overrides = words.split()
    return Trainer(recipe, [*overrides, *args.overrides])


def _mode(plan: Plan) -> str:
    return f"{plan.config.train.precision}{', compiled' * bool(plan.config.train.compile)}"


def step(words: str, args: argparse.Namespace) -> Iterator[Line]:
    """Times normzoo's loop against the peer's quickest bare step."""
    torch.compiler.reset()
    ours = _trainer(words, args)
    library = "timm" if ours.plan.config.diffusion is None else "diffusers"
    peers = {library: BareStep(ours, False, False)}
    if has_attention(ours.plan):
        peers[f"{library}, explicit attention"] = BareStep(ours, True, False)
    eager = quickest(list(peers), time_in_turns(peers, 3, 0.2))
    peers = {eager: peers[eager], f"{eager}, compiled": BareStep(ours, eager != library, True)}
    times = time_in_turns({"ours": ours, **peers}, args.turns)
    best = quickest(list(peers), times)
    yield Line("", times["ours"], best, times[best], _mode(ours.plan))


def timm_commands(plan: Plan, checkout: Path) -> dict[str, list[str]]:
    """Returns train.py's command line with each set of flags that may be its best."""
    name, arguments = twin(plan)
    train, workers = plan.config.train, max(1, hardware.cores_per_process() - 2)
    options = f"--model {name} --batch-size {train.batch_size} --drop-path {arguments.pop('drop_path_rate', 0)}"
    options += f" --model-kwargs {' '.join(f'{key}={value}' for key, value in arguments.items())} {TIMM_RECIPE}"
    options += f" --workers {workers} --log-interval {LOG_EVERY} --device {hardware.device_type()}"
    options += {"bf16": " --amp --amp-dtype bfloat16", "fp16": " --amp"}.get(train.precision, "")
    options += " --pin-mem --use-multi-epochs-loader" * ON_GPU + " --channels-last" * (not has_attention(plan))
    program = [sys.executable, "-c", TIMM_PROGRAM, str(checkout), "--data-dir", os.environ["NORMZOO_DATA"]]
    # Of the families, only ViT has a fused kernel for its main attention. It may lose on a CPU.
    may_lose = name.startswith("vit") and not ON_GPU
    kernels = {"": "1"} | ({", TIMM_FUSED_ATTN=0": "0"} if may_lose else {})
    compilers = {"": "", ", compiled": " --torchcompile inductor" + " --torchcompile-mode reduce-overhead" * ON_GPU}
    env = ["env", f"OMP_NUM_THREADS={train.threads}"]
    return {
        f"timm's train.py{kernel}{compiler}": [*env, f"TIMM_FUSED_ATTN={fused}", *program, *(options + flag).split()]
        for (kernel, fused), (compiler, flag) in itertools.product(kernels.items(), compilers.items())
    }


def trainer(words: str, args: argparse.Namespace) -> Iterator[Line]:
    """Times the steady steps of `normzoo train`, with its monitor and logs, against those of timm's train.py."""
    recipe, *overrides = words.split()
    overrides += args.overrides
    plan = resolve(*load_config(recipe, overrides))
    command = [*NORMZOO, "train", f"--config={recipe}", *overrides, f"--log.every={LOG_EVERY}", "--log.wandb=offline"]
    peers = timm_commands(plan, args.timm)
    with contextlib.ExitStack() as stack:
        start = functools.partial(TrainingProcess, by_cpu_time=is_one_core(plan.config.train.threads), stack=stack)
        processes = {name: start(line, "output.txt") for name, line in peers.items()}
        for mode, flags in MODES.items():
            processes[mode] = start([*command, *flags.split(), "--out=run"], "run/metrics.jsonl")
        warm_up(list(processes.values()))
        times = time_in_turns(processes, args.turns, 2)
    best = quickest(list(peers), times)
    return (Line(mode, times[mode], best, times[best], plan.config.train.precision) for mode in MODES)


def method(preset: str, precision: str, args: argparse.Namespace) -> Iterator[Line]:
    """Times a preset's step against pre-norm's."""
    torch.compiler.reset()
    pair = {
        name: _trainer(f"{METHOD_BASE} --preset={name} --train.precision={precision}", args)
        for name in (preset, "pre-ln")
    }
    own, plain = time_in_turns(pair, args.turns, 0.2).values()
    memory = pair[preset].kept_bytes() / pair["pre-ln"].kept_bytes()
    yield Line("", own, "pre-ln", plain, f"{_mode(pair[preset].plan)}; {memory:.1f}× the activations")


def _call(words: Sequence[str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if code := cli.main(words):
            raise RuntimeError(f"normzoo {' '.join(words)} exited with {code}")


def command(name: str, words: str, args: argparse.Namespace) -> Iterator[Line]:
    """Times a whole command once from the shell, and once in this process, where the libraries are loaded."""
    for module in (f"normzoo.cli.{name}_command", "normzoo.reports.page", "diffusers"):
        importlib.import_module(module)
    for run in (RUNS.keys() & words.split()) - {path.name for path in Path().iterdir()}:
        _call(["train", *RUNS[run].split(), f"--out={run}"])
    for seeds in (1, 12):
        Path(f"sweep-{seeds}.yaml").write_text(SWEEP.replace("SEEDS", str(list(range(seeds)))))
    first, second = ([name, *words.replace("OUT", f"{tempfile.mkdtemp(dir='.')}/out").split()] for _ in range(2))
    shell = seconds_of(lambda: subprocess.run([*NORMZOO, *first], check=True, stdout=subprocess.DEVNULL))
    yield Line("", [shell], "from Python", [seconds_of(lambda: _call(second))])


def rows() -> dict[str, Row]:
    row = functools.partial
    return {
        **{f"step/{name}": row(step, words) for name, words in MODELS.items()},
        **{f"trainer/{name}": row(trainer, MODELS[f"{name}/large"]) for name in ("vit", "cait", "convnext")},
        **{f"method/{name}/{each}": row(method, name, each) for name in SCHEMES for each in ("fp32", "bf16")},
        **{f"method/{name}": row(method, name, "auto") for name in PRESETS},
        **{
            f"command/{name}/{size}": row(command, name, words)
            for name, sizes in COMMANDS.items()
            for size, words in zip(("small", "large"), sizes, strict=True)
        },
    }


def _shown(times: Sequence[float]) -> str:
    return f"{statistics.median(times):.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--timm", type=lambda path: Path(path).absolute(), help="its checkout, for the rows `trainer`")
    parser.add_argument("--out", type=lambda path: Path(path).absolute(), help="also write the rows to this CSV file")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--list", action="store_true", help="print the rows' names")
    args, overrides = parser.parse_known_args()
    args.overrides, chosen = overrides, dict[str, Row]()
    for pattern in args.rows or [""]:
        if not (names := fnmatch.filter(rows(), f"{pattern}*")):
            parser.error(f"no row matches {pattern!r}; --list shows them")
        chosen |= {name: rows()[name] for name in names}
    if args.list:
        print("\n".join(chosen))
        return
    if args.turns < 1:
        parser.error("--turns must be 1 or more")
    if any(name.startswith("trainer") for name in chosen) and not (args.timm and (args.timm / "train.py").is_file()):
        parser.error("the rows `trainer` need --timm, a checkout of timm with its train.py")
    if not (data := Path(os.environ.get("NORMZOO_DATA", ".")).absolute()).joinpath("cifar-10-batches-py").is_dir():
        parser.error("NORMZOO_DATA must name the folder that holds cifar-10-batches-py")
    os.environ["NORMZOO_DATA"] = str(data)

    print("| Row | Seconds | Against | Its seconds | Ratio | Note |\n|---|---|---|---|---|---|", flush=True)
    found = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, measure in chosen.items():
            for suffix, times, against, theirs, note in measure(args):
                ratio = "" if name.startswith("command") else f"{median_ratio(times, theirs):.2f}"
                found.append([name + suffix, _shown(times), against, _shown(theirs), ratio, note])
                print(f"| {' | '.join(found[-1])} |", flush=True)
                if args.out:
                    pd.DataFrame(found, columns=COLUMNS).to_csv(args.out, index=False)


if __name__ == "__main__":
    main()
