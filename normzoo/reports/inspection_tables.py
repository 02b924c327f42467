"""The variants of `inspect.json` as tables."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from ..models.description import text_table
from .frames import frame

Variants = Mapping[str, dict[str, Any]]
_ROWS_BY_DEPTH = 8
_SCALARS = ("parameters", "flops_per_image", "loss", "starts_as_identity", "largest_block_change", "sharpness")


def variant_frame(variants: Variants) -> pd.DataFrame:
    def learning_rates(variant: dict[str, Any]) -> dict[str, Any]:
        return {key: variant["lr_range"][key] for key in ("lowest_loss_at", "breaks_at") if "lr_range" in variant}

    def scaling(variant: dict[str, Any]) -> dict[str, Any]:
        return {"scales_rightly": variant["coord_check"]["scaled"]["is_flat"]} if "coord_check" in variant else {}

    return frame(
        [
            {"variant": label, **{k: v[k] for k in _SCALARS}, **learning_rates(v), **scaling(v)}
            for label, v in variants.items()
        ]
    )


def coordinate_frame(variants: Variants) -> pd.DataFrame:
    checks = {label: variant["coord_check"] for label, variant in variants.items() if "coord_check" in variant}
    rows = [
        (label, kind == "scaled", site, width, change, check[kind]["slopes"][site])
        for label, check in checks.items()
        for kind in ("scaled", "plain")
        for site, changes in check[kind]["changes"].items()
        for width, change in zip(check["widths"], changes, strict=True)
    ]
    return pd.DataFrame(rows, columns=["variant", "has_base", "site", "width", "change", "slope"])


_WHY_NOT_FLAT = (
    "Look at the first site whose slope is off. If it is a norm, its entries most likely shrink or grow with the "
    "width, as a unit vector's do. Otherwise rule out too high an optim.lr, and too few seeds or images.\n"
)


def coordinate_text(variants: Variants) -> str:
    def slope(result: dict[str, Any], site: str) -> str | None:
        value = result["slopes"].get(site)
        return None if value is None else "none" if math.isnan(value) else f"{value:+.2f}"

    def outcome(result: dict[str, Any]) -> str:
        site = result["worst_site"]
        if site is None or math.isnan(result["slopes"][site]):
            return f"not measured, because {site or 'every change'} is 0 or not finite; try another optim.lr"
        return "flat" if result["is_flat"] else f"NOT flat, worst at {site}"

    parts = []
    for label, variant in variants.items():
        check = variant["coord_check"]
        scaled, plain, widths = check["scaled"], check["plain"], ", ".join(map(str, check["widths"]))
        rows = [(site, slope(scaled, site), slope(plain, site)) for site in scaled["slopes"] | plain["slopes"]]
        parts += [
            text_table((f"Coordinate check: {label}", "with base_width", "without"), rows),
            f"Slopes of log change against log width, after {check['steps']} updates at widths {widths}; 0 is right.",
            f"With base_width, as in a proxy: {outcome(scaled)}. Without it: {outcome(plain)}.",
            "" if scaled["is_flat"] else _WHY_NOT_FLAT,
        ]
    return "\n".join(parts)


def depth_frame(variants: Variants) -> pd.DataFrame:
    tables = {
        label: pd.DataFrame({probe: values["median"] for probe, values in variant["by_depth"].items()})
        for label, variant in variants.items()
    }
    return pd.concat(tables, names=["variant", "block"]).reset_index()


def inspection_text(variants: Variants) -> str:
    tables = []
    for label, variant in variants.items():
        parts = [
            (n["site"], n["kind"], n["count"], ", ".join(n["axes"] or ()) or None, n["eps"], None)
            for n in variant["norms"]
        ]
        parts += [(g["site"], g["kind"], g["count"], None, None, g["mean"]) for g in variant["gates"]]
        tables.append(text_table((f"Norms and gates: {label}", "kind", "count", "axes", "eps", "magnitude"), parts))

    rows: dict[str, Callable[[dict[str, Any]], Any]] = {
        "parameters": lambda v: f"{v['parameters']:,}",
        "GFLOPs an image, forward": lambda v: v["flops_per_image"] and v["flops_per_image"] / 1e9,
        "loss": lambda v: v["loss"],
        "blocks start as the identity": lambda v: v["starts_as_identity"],
        "largest change by a block": lambda v: v["largest_block_change"],
        "sharpness": lambda v: v["sharpness"],
    }
    if any("lr_range" in variant for variant in variants.values()):
        rows["ramp: lowest loss at lr"] = lambda v: v["lr_range"]["lowest_loss_at"] or "never learned"
        rows["ramp: breaks at lr"] = lambda v: v["lr_range"]["breaks_at"] or "did not break"
    table = [[name, *map(read, variants.values())] for name, read in rows.items()]

    depth = max(len(variant["blocks"]) for variant in variants.values())
    shown = sorted({round(row * (depth - 1) / (_ROWS_BY_DEPTH - 1)) for row in range(_ROWS_BY_DEPTH)})
    for probe, title in (("stream_rms", "stream RMS after block"), ("grad_norm", "gradient norm of block")):
        medians = [dict(enumerate(variant["by_depth"][probe]["median"])) for variant in variants.values()]
        table += [[f"{title} {index}", *(values.get(index) for values in medians)] for index in shown]
    return "\n\n".join([*tables, text_table(("", *variants), table)]) + "\n"
