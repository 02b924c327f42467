import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import QUICK, load_exported, read_metrics, read_summary, train_arguments, weights
from sklearn.datasets import load_digits
from torch.testing import assert_close

from normzoo.data.dataset import load_data
from normzoo.runs.folder import RunFolder

RANDOM = ["--model.drop_path_rate=0.2", "--augment.crop=pad", "--train.ema=0.9", "--train.accumulation=2"]


def score_by_hand(model):
    digits, cfg = load_digits(), model.pretrained_cfg
    pixels = torch.tensor(np.round(digits.images[::5] * 255 / 16) / 255, dtype=torch.float32)[:, None]
    logits, labels = model((pixels - cfg["mean"][0]) / cfg["std"][0]), torch.tensor(digits.target[::5])
    return F.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()


def test_learns_and_the_summary_describes_the_exported_model(cli):
    options = ["--train.steps=120", "--train.batch_size=50", "--data.val_size=none", "--train.ema=0.9"]
    output = cli(*train_arguments("run", *options, "--train.precision=auto"))
    assert "images/s" in output and "left" in output and "\x1b" not in output
    summary, model = read_summary("run"), load_exported("run")
    assert (summary["status"], summary["step"], summary["format_version"]) == ("completed", 120, 1)
    assert score_by_hand(model) == pytest.approx((summary["val/loss"], summary["val/top1"]), abs=1e-5)
    assert summary["val/top1"] > 0.8 and summary["val_raw/loss"] != summary["val/loss"]
    assert model.pretrained_cfg["label_names"] == list("0123456789")
    assert json.loads(cli("eval", "run"))["val/loss"] == summary["val/loss"]
    assert json.loads(cli("eval", "run", "--step=120"))["val/loss"] == summary["val/loss"]

    torch.manual_seed(0)
    initial = timm.create_model("local-dir:run/model").eval()
    assert score_by_hand(initial)[0] == pytest.approx(summary["val/loss_init"], abs=1e-5)


@pytest.mark.cpu
def test_updates_match_a_plain_torch_loop(cli):
    options = ["--augment.mixup=0", "--data.train_size=20", "--train.batch_size=20", "--train.accumulation=4"]
    optim = ["--optim.name=sgd", "--optim.lr=0.5", "--optim.weight_decay=0", "--optim.clip_grad=0.3"]
    cli(*train_arguments("run", *options, *optim, "--optim.warmup_steps=2"))

    split = load_data(RunFolder(Path("run")).stored_config().data).train
    x = (split.images.pixels[split.rows].permute(0, 3, 1, 2) / 255 - 0.305) / 0.376
    torch.manual_seed(0)
    model = timm.create_model("local-dir:run/model")
    optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum=0.9, nesterov=True)
    for line in read_metrics("run"):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), torch.tensor(split.labels), label_smoothing=0.1)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        assert (line["train/loss"], line["train/grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
    assert_close(weights("run"), dict(model.state_dict()), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        ("{name: cait_micro_patch4_32_nz, depth: 1, norm: actnorm}", "radam"),
        ("{name: convnext_micro_nz, depths: [1, 1, 1], norm: batchnorm}", "lamb"),
        ("{name: dit_micro_2_nz, depth: 1}", "muon"),
        ("{name: resnet10t}", "sgd"),
    ],
)
def test_each_family_takes_real_updates(model, optimizer, cli):
    Path("c.yaml").write_text(f"model: {model}\ndata: {{name: digits}}\noptim: {{name: {optimizer}, lr: 0.01}}")
    no_grid = ["--diffusion.grid_per_class=0"] if "dit" in model else []
    cli("train", "--config=c.yaml", "--log.wandb=off", *QUICK, "--train.steps=20", *no_grid)
    (run,) = Path("runs").iterdir()
    losses = [line["train/loss"] for line in read_metrics(run)]
    assert np.mean(losses[-5:]) < np.mean(losses[:3])
    assert json.loads(cli("eval", run))["val/loss"] == read_summary(run)["val/loss"]


@pytest.mark.cpu
def test_gradient_checkpointing_leaves_batchnorms_statistics_as_they_are(cli):
    for enabled in ("true", "false"):
        cli(*train_arguments(enabled, "--model.norm=batchnorm", f"--train.grad_checkpointing={enabled}"))
    assert_close(weights("true"), weights("false"))


@pytest.mark.cpu
def test_the_stored_config_repeats_the_run_and_the_seed_matters(cli):
    cli(*train_arguments("first", *RANDOM, "--preset=vit-22b", "--model.embed_norm=dyt"))
    cli("train", "--config=first/config.yaml", "--out=second")
    cli("train", "--config=first/config.yaml", "--out=third", "--seed=1")
    assert read_metrics("first") == read_metrics("second") != read_metrics("third")
    assert Path("first/data.json").read_text() == Path("third/data.json").read_text()


def test_divergence_is_a_result(cli):
    output = cli(
        *train_arguments("run", "--model.norm=none", "--optim.name=sgd", "--optim.lr=1e9", "--optim.clip_grad=0")
    )
    summary = read_summary("run")
    assert (summary["status"], summary["val/loss"]) == ("diverged", None) and "Diverged" in output
    assert summary["val/loss_init"] == pytest.approx(2.3, abs=0.1)
    assert read_metrics("run")[-1]["step"] == summary["step"] < 6 and not Path("run/model").exists()


def test_fine_tuning_from_a_run_folder(cli):
    cli(*train_arguments("first", "--data.classes=[0,1,2]", "--model.norm=rmsnorm"))
    frozen = ["--model.pretrained=first", "--optim.lr=0"]
    for index, source in enumerate(["first", "first/model/model.safetensors", "first/checkpoints/step-00000006.pt"]):
        cli(*train_arguments(f"same{index}", f"--model.pretrained={source}", "--data.classes=3"))
        assert read_summary(f"same{index}")["val/loss_init"] == read_summary("first")["val/loss"]

    cli(*train_arguments("other", *frozen, "--data.classes=[7,8,9]", "--model.img_size=12"))
    first, other = load_exported("first"), load_exported("other")
    assert other.design.norm == "rmsnorm" and other.pos_embed.shape[1] == 10
    assert torch.equal(other.blocks[0].mlp.fc1.weight, first.blocks[0].mlp.fc1.weight)
    assert not torch.equal(other.head.weight, first.head.weight)

    assert "transfer=True" in cli(*train_arguments("post", *frozen, "--model.placement=post"), code=2)
    cli(*train_arguments("post", *frozen, "--model.placement=post", "--model.transfer=true"))
    assert "trained on" in cli("eval", "first", "--data.holdout=0.5", code=2)
    assert "other classes" in cli("eval", "first", "--data.classes=[7,8,9]", code=2)


def test_fine_tuning_from_a_twins_file_keeps_its_normalisation(cli):
    twin = timm.create_model("vit_tiny_patch16_224", depth=2)
    torch.save(twin.state_dict(), "twin.pth")
    options = ["--model.name=vit_tiny_patch16_224_nz", "--model.patch_size=16", "--model.img_size=32", "--optim.lr=0"]
    cli(*train_arguments("run", *options, "--model.pretrained=twin.pth", "--model.in_chans=3"))
    model = load_exported("run")
    assert torch.equal(model.patch_embed.proj.weight, twin.patch_embed.proj.weight)
    assert (model.pretrained_cfg["mean"], model.num_classes) == ([0.5] * 3, 10)
