"""docs/config.md, from the schema."""

import json

from pydantic.fields import FieldInfo

from normzoo.config.schema import SECTIONS, Config
from normzoo.config.values import AUTO

INTRODUCTION = """# Config keys

Generated from the schema by `make docs`. [Training](training.md#configs) says how configs combine.
Other keys under `model` go to `timm.create_model`; [the zoo](zoo.md#options) lists them. `diffusion` is for DiT only.
"""


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default is None:
        return "auto" if AUTO in field.metadata else "none"
    return json.dumps(field.default).strip('"')


def table(title: str, fields: dict[str, FieldInfo]) -> str:
    rows = [
        f"| `{name}` | {default_of(field)} | {' '.join((field.description or '').split())} |"
        for name, field in fields.items()
        if name not in SECTIONS
    ]
    return "\n".join([f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])


def reference() -> str:
    tables = [table(f"`{name}`", section.model_fields) for name, section in SECTIONS.items()]
    return "\n".join([INTRODUCTION, table("Top level", Config.model_fields), *tables])
