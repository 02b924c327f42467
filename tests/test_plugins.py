"""Gates, inits, probes and schedules from outside the package, `norm_args`, `init_std`, and slots that name a norm."""

import json
import math
from pathlib import Path

import pytest
import timm
import torch
from helpers import FAMILIES, QUICK, images, randomize, tiny, train_arguments, write_sweep
from timm.models._hub import save_for_hf
from torch.testing import assert_close

import normzoo
from normzoo.config.loading import load_config
from normzoo.config.plugins import hash_plugins
from normzoo.config.schedule import create_schedule
from normzoo.models.structure import structure_of

pytestmark = pytest.mark.usefixtures("own_registries")

PLUGINS = '''
import normzoo, torch

@normzoo.register_gate("tanh", init=0.3)
class TanhGate(torch.nn.Module):
    """A bounded factor for each channel."""
    def __init__(self, dim, init):
        super().__init__()
        self.angle = torch.nn.Parameter(torch.full((1, dim), init))
    def forward(self, x):
        return x * self.angle.tanh()

@normzoo.register_init("orthogonal")
def orthogonal(weight, info):
    if info.role == "hidden":
        torch.nn.init.orthogonal_(weight, gain=info.index**-0.5)

@normzoo.register_probe("mean-change")
def mean_change(block, input, output):
    return (block(input) - input).mean()

@normzoo.register_schedule("halves")
def halves(progress):
    return 1.0 if progress < 0.5 else 0.5
'''
ROLES = {"attn": "attention", "mlp": "mlp", "conv": "conv"}
OWN = {"imports": ["four.py"], "model.gate": "tanh", "model.init": "orthogonal", "optim.schedule": "halves"}


@pytest.mark.cpu
def test_four_plugins_train_sweep_export_and_reload(cli):
    Path("four.py").write_text(PLUGINS)
    sweep = write_sweep("model.gate_init: {values: [auto, 0.6]}", fixed=["--log.wandb=off", "--optim.warmup_steps=0"])
    result = normzoo.sweep(sweep, OWN, out="out", workers=1)
    first = result.runs[0]
    assert first.metrics["lr"].tolist() == [3e-3] * 3 + [1.5e-3] * 3
    assert first.metrics["blocks/gate/00"][0] == pytest.approx(0.3, abs=0.01)
    assert (
        result.blocks["mean-change"].tolist()[:2] == first.metrics.filter(like="blocks/mean-change").iloc[-1].tolist()
    )
    assert "mean-change" in [axes.get_ylabel() for axes in result.figures["by_depth"].axes]
    assert "mean-change" in [axes.get_title() for axes in first.figures["heat_maps"].axes]

    alone = normzoo.train(first.config, out="alone")
    assert alone.metrics.equals(first.metrics)
    listed = cli("list", "--imports=four.py")
    assert all(word in listed for word in ("A bounded factor", "orthogonal", "mean-change", "halves", "wsd", "t-fixup"))
    Path("four.py").unlink()
    assert type(alone.model().blocks[0].attn.gate).__name__ == "TanhGate"
    assert json.loads(cli("eval", alone.path))["val/loss"] == alone.summary["val/loss"]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_init_reaches_every_weight_once_with_its_role(family):
    seen = []

    @normzoo.register_init("roles")
    def by_role(weight, info):
        weight.fill_(["input", "hidden", "output", "embedding"].index(info.role) + 1)
        seen.append((weight.numel(), info))

    model = tiny(family, init="roles", **({"zero_init": False} if family == "dit" else {}))
    roles = structure_of(model).roles
    expected = {"input": 1, "hidden": 2, "output": 3, "embedding": 4}
    weights = {name: weight for name, weight in model.named_parameters() if roles[name] in expected}
    assert all(weight.eq(expected[roles[name]]).all() for name, weight in weights.items())
    assert weights.keys() == {name for name, weight in model.named_parameters() if weight.ndim > 1}
    real = [(size, info) for size, info in seen if info.fan_in != 8 or info.fan_out != 8]  # not the zoo's trial
    assert sum(size for size, _ in real) == sum(weight.numel() for weight in weights.values())
    fc1 = [(info.index, info.depth, info.fan_out // info.fan_in) for _, info in real if info.part == "fc1"]
    assert fc1[:2] == [(1, 2, 4), (2, 2, 4)]


@pytest.mark.parametrize(
    "function",
    [lambda weight, info: setattr(weight, "data", torch.ones_like(weight)), lambda weight, info: weight * 0 + 1],
    ids=["assigned", "returned"],
)
def test_an_init_may_assign_or_return_its_values(function):
    normzoo.register_init("ones")(function)
    assert all(weight.eq(1).all() for weight in tiny("vit", init="ones").parameters() if weight.ndim > 1)


@pytest.mark.parametrize("kind", ["norm", "placement", "gate", "init", "probe", "schedule", "attention", "preset"])
def test_a_decorator_without_its_name_is_refused(kind):
    with pytest.raises(ValueError, match=f"@normzoo.register_{kind}"):
        getattr(normzoo, f"register_{kind}")(lambda: None)


def test_a_word_that_a_config_reads_as_a_switch_is_refused_where_a_word_is_wanted(cli):
    normzoo.register_norm("moded")(lambda dim, mode="on-tokens": torch.nn.Identity())
    assert "takes a word" in cli(*train_arguments("run", "--model.norm=moded", "--model.norm_args.mode=off"), code=2)


@pytest.mark.parametrize(
    ("setting", "before", "after"),
    [
        ("S = {}", "torch.tanh", "torch.sigmoid"),
        ("S = {}", "torch.nn.ELU(1.0)", "torch.nn.ELU(2.0)"),
        ("S = {}", "torch.float32", "torch.float16"),
        ("S = [{}]", "1", "2"),
        ("S = numpy.array([{}])", "1", "2"),
        ("S = types.SimpleNamespace(k={})", "1", "2"),
        ("@dataclasses.dataclass\nclass C:\n    k: int\nS = C({})", "1", "2"),
    ],
)
def test_a_notebooks_plugin_is_known_by_the_settings_that_it_reads(setting, before, after):
    def hashed(value):
        cell = {"__name__": "__main__"}
        exec(f"import dataclasses, numpy, torch, types\n{setting.format(value)}\nshape = lambda progress: S", cell)
        return hash_plugins({"schedule/mine": cell["shape"]}, ["mine"])

    assert hashed(before) == hashed(before) != hashed(after)


def test_a_users_gate_or_init_that_zeroes_a_branch_is_refused_beside_another_zero():
    normzoo.register_init("closed")(lambda weight, info: weight.zero_() if info.ends_branch else None)
    normzoo.register_gate("constant", init=0.0)(lambda dim, init: torch.nn.Identity())
    with pytest.raises(ValueError, match="ever receive a gradient"):
        tiny("vit", init="closed", gate="rezero")
    assert not tiny("vit", init="closed", gate="constant").blocks[0].mlp.fc2.weight.any()


@pytest.mark.parametrize("family", FAMILIES)
def test_init_std(family):
    model = tiny(family, init_std=0.1, **({"dims": (64, 64)} if family == "convnext" else {"embed_dim": 64}))
    spreads = [weight.std().item() for name, weight in model.named_parameters() if "fc1.weight" in name]
    assert spreads == pytest.approx([0.1] * len(spreads), rel=0.03) and spreads
    with pytest.raises(ValueError, match="init_std has no effect"):
        tiny(family, init_std=0.1, init="xavier")


class Clip(torch.nn.Module):
    def __init__(self, dim, bound=1.0, slope_init=1.0):
        super().__init__()
        self.bound, self.slope = bound, torch.nn.Parameter(torch.tensor([slope_init]))

    def forward(self, x):
        return (self.slope * x).clamp(-self.bound, self.bound)


def test_norm_args_reach_the_norms_that_take_them_and_are_saved():
    normzoo.register_norm("clip")(Clip)
    model = tiny("cait", norm="derf", qk_norm="clip", norm_args={"alpha_init": 0.75, "bound": 0.1})
    assert (model.norm.alpha.item(), model.blocks[0].attn.q_norm.bound) == (0.75, 0.1)
    save_for_hf(randomize(model), "saved", safe_serialization=True)
    assert torch.equal(timm.create_model("local-dir:saved", pretrained=True)(images()), model(images()))

    same_function, other = (tiny("cait", norm="derf", qk_norm="clip", norm_args=args) for args in ({"bound": 0.1}, {}))
    same_function.load_state_dict(model.state_dict())
    for target, source in ((other, model), (model, other)):
        with pytest.raises(normzoo.WeightsMismatchError, match="norm_args"):
            target.load_state_dict(source.state_dict())
    for args, words in (
        ({"alpha": 1}, "no effect"),
        ({"alpha_init": "big"}, "number"),
        ({"alpha_init": math.nan}, "finite"),
    ):
        with pytest.raises(ValueError, match=words):
            tiny("vit", norm="dyt", norm_args=args)


def test_norm_args_in_a_config_and_a_sweep(cli):
    Path("base.yaml").write_text("extends: quickstart\nmodel: {norm: derf, norm_args: {alpha_init: 2, shift_init: 1}}")
    arguments = load_config("base.yaml", ["--model.norm_args.alpha_init=1e-1"])[0].model.arguments
    assert arguments["norm_args"] == {"alpha_init": 0.1, "shift_init": 1}
    for clearing in ("--preset=dyt", "--model.norm_args=none"):
        assert "norm_args" not in load_config("base.yaml", [clearing])[0].model.arguments
    sweep = write_sweep("model.norm: {values: [dyt, rmsnorm]}", "model.norm_args.alpha_init: {values: [0.5, 2]}")
    output = cli("sweep", sweep, "--dry-run")
    assert "2 trials" in output and "norm_args.alpha_init has no effect" in output


def test_a_users_norm_has_its_parameters_logged_and_its_arguments_name_the_arms():
    normzoo.register_norm("clip")(Clip)
    for slope in (0.5, 2):
        options = ["--model.norm=clip", f"--model.norm_args.slope_init={slope}", "--log.wandb=off", "--log.report=off"]
        run = normzoo.train("quickstart", [*QUICK, *options], out=f"runs/{slope}")
        assert run.metrics["blocks/clip_slope/01"][0] == pytest.approx(slope, abs=0.01)
    sweep = normzoo.load_sweep("runs")
    assert sweep.arms["arm"].tolist() == ["norm_args.slope_init=0.5", "norm_args.slope_init=2"]
    assert "clip_slope" in sweep.blocks


@pytest.mark.parametrize("family", FAMILIES)
def test_a_slot_names_its_own_norm(family):
    normzoo.register_placement("mixed")(lambda site: normzoo.Slots(before="RMSNorm", after=True, sum="none"))
    model = tiny(family, placement="mixed", norm="dyt", norm_eps=1e-3)
    in_blocks = [row for row in normzoo.describe(model).norms if "blocks" in row.site]
    assert {(row.site.rpartition(".")[2], row.kind, row.eps) for row in in_blocks} == {
        ("before", "rmsnorm", 1e-3),
        ("after", "dyt", None),
    }


def test_a_norm_that_asks_is_told_its_site():
    @normzoo.register_norm("dyt-by-site")
    def by_site(dim, site, affine=True):
        alpha = {"attention": 0.75, "mlp": 0.25}[site.role] / site.index if site.role else site.depth
        return normzoo.create_norm("dyt", dim, affine=affine, norm_args={"alpha_init": alpha})

    for model in (tiny("dit", norm="dyt-by-site"), normzoo.swap_norms(tiny("dit"), "dyt-by-site")):
        norms = [unit.before for block in model.blocks for unit in block.units()] + [model.norm]
        assert [(norm.alpha.item(), norm.weight) for norm in norms] == [
            (a, None) for a in (0.75, 0.25, 0.375, 0.125, 2)
        ]
    with pytest.raises(ValueError, match="asks for its site"):
        normzoo.swap_norms(torch.nn.Sequential(torch.nn.LayerNorm(4)), "dyt-by-site")


def test_a_norms_own_argument_called_site_stays_its_own():
    normzoo.register_norm("own")(lambda dim, site=0.25: torch.nn.LayerNorm(dim, eps=site))
    normzoo.register_norm("needed")(lambda dim, site: torch.nn.LayerNorm(dim, eps=site))
    assert tiny("vit", norm="own").norm.eps == 0.25
    assert [tiny("vit", norm=name, norm_args={"site": 0.5}).norm.eps for name in ("own", "needed")] == [0.5, 0.5]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_norms_site_is_where_it_stands(family):
    class Told(torch.nn.Module):
        def __init__(self, dim, site):
            super().__init__()
            self.site = site

    normzoo.register_norm("told")(Told)
    slots = dict.fromkeys(["before", "inner", "after", "sum"], True) | {"qkv": family != "convnext"}
    normzoo.register_placement("all")(lambda site: normzoo.Slots(**slots))
    model = tiny(family, norm="told", placement="all", embed_norm=True, final_norm=True, stream_norm_every=2)
    blocks = list(structure_of(model).blocks)
    outside = {"embed_norm": "embed", "stem.norm": "embed", "stages.1.downsample.norm": "downsample"}
    for name in (row.site for row in normzoo.describe(model).norms):
        index = next((i for i, block in enumerate(blocks, 1) if name.startswith(block)), None)
        role = next((role for word, role in ROLES.items() if f".{word}" in name), None)
        slot = name.rpartition(".")[2].removesuffix("_norm") if index else outside.get(name, "final")
        assert model.get_submodule(name).site == normzoo.NormSite(slot, role, index, 2)


def test_under_adaln_a_users_norm_drops_its_gain_as_a_built_in_one_does():
    def shapes(**options):
        return {name: values.shape for name, values in tiny("dit", qk_norm=True, **options).named_parameters()}

    normzoo.register_norm("mine")(lambda dim, affine=True: torch.nn.LayerNorm(dim, elementwise_affine=affine))
    normzoo.register_norm("fixed")(lambda dim: torch.nn.LayerNorm(dim))
    assert shapes(norm="mine") == shapes()
    with pytest.warns(UserWarning, match="give it an argument `affine`"):
        fixed = shapes(norm="fixed")
    assert shapes(norm="mine", norm_args={"affine": True}) == fixed != shapes()
    assert shapes(norm="mine", pass_affine=False) == fixed
    kept = tiny("dit", norm="mine", pass_affine=False)
    with pytest.raises(ValueError, match="pass_affine is False in the weights and True in the model"):
        tiny("dit", norm="mine").load_state_dict(kept.state_dict())
    assert normzoo.swap_norms(kept, "layernorm").norm.weight is None


def lrs(*overrides):
    schedule = create_schedule(load_config("quickstart", ["optim.lr=1", *overrides])[0], 1000)
    return [schedule.lr(step) for step in range(1, schedule.steps + 1)]


def test_the_two_new_schedules(cli):
    wsd = lrs("optim.schedule=wsd", "train.steps=22", "optim.warmup_steps=2")
    assert wsd == pytest.approx([0.5, *[1] * 18, 0.75, 0.5, 0.25])
    inverse = lrs("optim.schedule=inverse-sqrt", "train.steps=30", "optim.warmup_steps=4")
    assert inverse[4:] == pytest.approx([math.sqrt(4 / taken) for taken in range(4, 30)])
    normzoo.register_schedule("negative")(lambda progress: 0.5 - progress)
    normzoo.register_schedule("percent")(lambda progress: 100 * (1 - progress))
    refused = {"inverse_sqrt": "warmup", "negative": "not a share", "percent": "not a share", "cosin": "'cosine'"}
    for name, words in refused.items():
        error = cli(*train_arguments("run", f"--optim.schedule={name}", "--optim.warmup_steps=0"), code=2)
        assert words in error and "optim.schedule (in the command line)" in error


@pytest.mark.parametrize(
    "code", ["{}['oops']", "normzoo.register_placement('mine')(lambda site: {}['oops'])"], ids=["import", "use"]
)
def test_an_exception_in_a_plugin_keeps_its_traceback(code, cli):
    Path("faulty.py").write_text(f"import normzoo\n{code}\n")
    error = cli(*train_arguments("run", "--imports=[faulty.py]", "--model.placement=mine"), code=2)
    assert 'faulty.py", line 2' in error and "KeyError: 'oops'" in error
    assert "Traceback" not in cli(*train_arguments("run", "--model.placement=mien"), code=2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet10t", {"conv1.0.weight": "input", "layer1.0.conv1.weight": "hidden", "fc.weight": "output"}),
        ("densenet121", {"features.conv0.weight": "input", "features.transition1.conv.weight": "hidden"}),
        ("resmlp_12_224", {"norm.alpha": "gain", "stem.proj.bias": "bias", "head.weight": "output"}),
        ("vit_tiny_patch16_224", {"pos_embed": "embedding", "patch_embed.proj.weight": "input", "norm.weight": "gain"}),
    ],
)
def test_the_roles_of_a_stock_models_parameters(name, expected):
    with torch.device("meta"):
        roles = structure_of(timm.create_model(name)).roles
    assert {key: roles[key] for key in expected} == expected


def test_a_users_gate_sees_every_token():
    normzoo.register_gate("centred")(lambda dim, init: torch.nn.LayerNorm((5, dim)))
    model = randomize(tiny("vit", gate="centred"))
    structure, plain = structure_of(model), model(images())
    with structure.shortcuts():
        assert_close(model(images()), plain)
