"""Whatever is typed gives a valid config or a clear error, never a traceback."""

import inspect
from pathlib import Path

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from normzoo.cli import main
from normzoo.config.schema import KEYS
from normzoo.models.catalog import MODELS
from normzoo.models.options import OPTION_NAMES

BASES = {
    name: f"model: {{name: {name}, {size}}}\ndata: {{name: digits}}\ntrain: {{epochs: 3}}\n"
    for name, size in {
        "vit_micro_patch4_32_nz": "depth: 1",
        "cait_micro_patch4_32_nz": "depth: 1",
        "dit_micro_4_nz": "depth: 1",
        "convnext_micro_nz": "depths: [1, 1, 1]",
    }.items()
}
ARGUMENTS = {*OPTION_NAMES, "transfer", *(key for name in BASES for key in inspect.signature(MODELS[name]).parameters)}
NAMES = st.one_of(
    st.sampled_from([key for key in (*KEYS, "extends", "model") if key != "imports"]),
    st.sampled_from(sorted(f"model.{name}" for name in ARGUMENTS)),
)
WORDS = [
    "none",
    "~",
    "auto",
    "[1, 2]",
    "{a: b}",
    "[[]]",
    "[",
    "1e999",
    "*a",
    "off",
    "[{a: 1}]",
    "0",
    "-1",
    "2020-13-45",
]
VALUES = st.one_of(st.text(max_size=8), st.floats().map(str), st.integers().map(str), st.sampled_from(WORDS))
PIECES = st.one_of(
    NAMES, VALUES, st.sampled_from([": ", "\n", "\n  ", "- ", "{", "}", "&a ", "<<: ", "? ", "---", "!"])
)


def check(capsys, *arguments):
    code = main(["train", "--dry-run", *arguments])
    output, error = capsys.readouterr()
    if code == 0:
        assert yaml.safe_load(output)["train"]["batch_size"] > 0
    else:
        assert code == 2 and error.startswith("normzoo: error: ") and len(error) > 30


@settings(max_examples=200)
@given(st.sampled_from(list(BASES)), NAMES, VALUES)
def test_any_value_in_a_file_or_an_override(capsys, base, key, value):
    Path("base.yaml").write_text(BASES[base])
    Path("c.yaml").write_text(f"extends: base.yaml\n{key}: {value}", errors="surrogatepass")
    check(capsys, "--config=c.yaml")
    check(capsys, "--config=base.yaml", f"--{key}={value}")


@given(st.one_of(st.binary(), st.lists(PIECES, max_size=12).map(lambda pieces: "".join(pieces).encode())))
def test_any_file(capsys, content):
    for start in (b"", BASES["vit_micro_patch4_32_nz"].encode()):
        Path("c.yaml").write_bytes(start + content)
        check(capsys, "--config=c.yaml")


@given(st.lists(st.one_of(NAMES.map("--{}".format), VALUES.filter(lambda word: not word.startswith("-"))), max_size=4))
def test_any_arguments(capsys, words):
    check(capsys, "--config=quickstart", *words)
