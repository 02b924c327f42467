"""Redraws the atlas's figures, and rewrites the tables in docs/atlas.md, from its CSV files."""

from figures import FIGURES
from studies import FOLDER, PAGE
from tables import with_current_tables

if __name__ == "__main__":
    for name, draw in FIGURES.items():
        draw().savefig(FOLDER / f"{name}.png", metadata={"Software": None})
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"Wrote {PAGE}, and {len(FIGURES)} figures in {FOLDER}")
