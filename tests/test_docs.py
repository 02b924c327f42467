import re
import runpy
from pathlib import Path

import pytest
from helpers import ROOT

import normzoo
from normzoo.models.options import OPTION_NAMES

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def examples(language):
    return [
        pytest.param(code, id=f"{name}-{index}")
        for name, page in sorted(PAGES.items())
        for index, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))
    ]


@pytest.mark.parametrize("name", sorted(name for name, page in PAGES.items() if "```python" in page))
def test_python_examples_run(name, own_registries):
    """A page's examples run in order, as a notebook's cells do."""
    namespace = {"__name__": "__main__"}
    for code in re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL):
        exec(code, namespace)
    if name == "tutorial.md":
        assert namespace["result"].arms.caveat.isna().all() and list(namespace["result"].arms.seeds) == [5, 5, 5]
        assert namespace["result"].arms.verdict[1] in ("better", "worse", "equivalent", "undecided")


@pytest.mark.parametrize("text", examples("yaml"))
def test_config_examples_are_valid(text, cli):
    Path("example.yaml").write_text(text)
    if text.startswith("program:"):
        assert "to run" in cli("sweep", "example.yaml", "--dry-run")
    else:
        assert "precision" in cli("train", "--config=example.yaml", "--dry-run")


def test_the_config_reference_matches_the_schema():
    assert PAGES["config.md"] == runpy.run_path(str(ROOT / "scripts/config_reference.py"))["reference"]()


def test_every_norm_placement_and_option_is_named():
    names = [*normzoo.list_norms(), *normzoo.list_placements(), *OPTION_NAMES]
    assert [name for name in names if not re.search(f"`{name}[`=]", PAGES["methods.md"] + PAGES["zoo.md"])] == []


@pytest.mark.parametrize("path", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / (file or path.name)
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
