"""Failed runs, and the changes that are tried on them."""

import shlex
from pathlib import Path

import pytest
from helpers import before_each_step, read_summary, train_arguments

import normzoo

SMALL = ["--model.embed_dim=16", "--model.num_heads=1", "--train.steps=50", "--monitor.every=off", "--train.threads=1"]


def test_a_remedy_works_if_it_learns_and_its_command_gives_its_loss(cli):
    output = cli(*train_arguments("run", *SMALL, "--train.steps=100", "--optim.lr=1e-9", "--model.placement=post"))
    risk, seen, guessed, pointer = map(
        output.index, ("own risk: placement post", "Seen:", "Guessed", "normzoo diagnose")
    )
    assert risk < seen < guessed < pointer
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    found = normzoo.diagnose("run", budget=2, workers=2)
    first, second = found.remedies.to_dict("records")
    assert (first["overrides"], first["worked"]) == ({"optim.lr": 1e-3}, True)
    assert (second["overrides"], second["worked"]) == ({"model.placement": "pre"}, False) and second["loss"] < 3
    assert found.conclusion == "`optim.lr=0.001` trains; `model.placement=pre` does not."
    assert {path: path.read_bytes() for path in before} == before and found.path.is_file()

    cli(*shlex.split(first["command"])[1:], "--out=mended")
    assert read_summary("mended")["val/loss"] == pytest.approx(first["loss"], rel=1e-6)
    assert "nothing to mend" in cli("diagnose", "mended", code=2)


def test_a_lower_learning_rate_is_tried_from_the_last_good_checkpoint(cli):
    def spoil(step, state, examples):
        examples["images"] *= float("nan") if step == 95 else 1

    with before_each_step(spoil):
        cli(*train_arguments("run", *SMALL, "--train.steps=100", "--train.checkpoint_every=10", "--optim.lr=1e-2"))
    assert read_summary("run")["post_mortem"]["last_good_checkpoint"] == "checkpoints/step-00000090.pt"
    (remedy,) = normzoo.diagnose("run", budget=1).remedies.to_dict("records")
    assert (remedy["overrides"], remedy["from_step"], remedy["step"]) == ({"optim.lr": 1e-3}, 90, 100)
    assert remedy["worked"]  # ten updates from the start would not


@pytest.mark.parametrize(
    ("options", "first"),
    [
        (["--model.norm=none"], {"model.norm": "layernorm"}),
        (["--model.placement=post"], {"model.placement": "pre"}),
        (["--model.init_std=1"], {"model.init_std": "auto"}),
        ([], {"optim.lr": 1e-3}),
    ],
)
def test_the_designs_own_risk_is_tried_first(options, first, cli):
    cli(*train_arguments("run", "--optim.lr=1e30", *options))
    assert normzoo.diagnose("run", dry_run=True).remedies.overrides[0] == first
    assert not Path("run/diagnosis.json").exists()


def test_a_folder_without_a_run_is_refused(cli):
    assert "nowhere" in cli("diagnose", "nowhere", code=2)
