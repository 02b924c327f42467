"""What a reader must know before quoting a study's table."""

from dataclasses import replace

from ..data.sources.listing import is_test
from ..runs.fingerprints import are_same_images
from ..runs.labels import label
from .analysis import Analysis
from .setting import Setting

WEAK_RECIPE = "The recipe says little about the blocks, as the baseline is not clearly better than its control"
_NAMED_IN_A_NOTE = 8


def _recipe(settings: list[Setting]) -> str:
    """Says what was trained, so that a table can stand alone."""
    trials = [setting.baseline.typical for setting in settings if setting.baseline]
    facts = [
        [trial.record.config.get(key) for trial in trials] for key in ("model.name", "data.name", "train.batch_size")
    ]
    facts.append([trial.summary.steps for trial in trials])
    if not all(own and all(own) for own in facts):
        return ""
    models, data, batch, steps = (" or ".join(map(str, dict.fromkeys(own))) for own in facts)
    controls = "; ".join(dict.fromkeys(setting.control.name for setting in settings if setting.control))
    control = f" The control ({controls}) is the baseline at its least depth." * bool(controls)
    return f"The baseline is derived from {models}, and trains on {data} for {steps} steps of {batch} images.{control} "


def method(settings: list[Setting]) -> str:
    """Returns how the headline's figures were made."""
    is_compared = {setting.comparison is not None for setting in settings}
    chosen = ["was tuned on one seed, and is scored on others"] * (True in is_compared)
    chosen += ["is scored on each seed at the learning rate that is best on the others"] * (False in is_compared)
    return _recipe(settings) + (
        f"Each arm {'; or, in a sweep, it '.join(chosen)}. Figures are means over the seeds that did not fail, ± a 95% "
        "interval. Δ is paired by seed, and its interval is widened for the number of arms. A verdict is on the "
        "validation loss, and allows for luck in the tuning. The trend is that of Δ from the fork nearest a quarter "
        "of the run to its end. The speed-up is the baseline's steps to the arm's loss, over the arm's steps."
    )


def set_aside(count: int) -> str:
    return f"{count} trials of another length are left out; the command that ran them reports them again."


def _listed(by_setting: dict[Setting, list[str]], all_arms: int) -> str:
    if sum(map(len, by_setting.values())) == all_arms > 1:
        return "each arm"
    names = [
        name + f" ({setting.title})" * bool(setting.title)
        for setting, own in by_setting.items()
        for name in (["each arm"] if len(own) == len(setting.arms) > 1 else own)
    ]
    more = len(names) - _NAMED_IN_A_NOTE
    return "; ".join(names[:_NAMED_IN_A_NOTE]) + (f"; and {more} more" if more > 0 else "")


def notes(analysis: Analysis) -> list[str]:
    about_arms: dict[str, dict[Setting, list[str]]] = {}
    is_tested = any(result.test for result in analysis.results)
    for setting, arm in analysis.pairs:
        results, summary, baseline = arm.results, arm.typical.summary, setting.baseline
        is_comparable = baseline is None or arm.is_comparable_with(baseline)
        is_old_fixup = results[0].has_superseded_fixup
        is_unpaired = arm.mean() and (baseline is None or setting.is_compared(arm)) and not setting.difference(arm)
        test_split = next((result.test["val_split"] for result in arm.scored if result.test), None)
        holding = {
            "One seed only, so there is no interval and nothing can be told from noise": len(arm.scored) == 1,
            f"The best learning rate is the {arm.edge} tried, so a better one may lie beyond": arm.edge,
            "One learning rate only, so it is not tuned": arm.best and len(arm.curve.points) == 1,
            "Seeds failed even at the best setting, and are in no mean": arm.failed,
            "The validation loss is well above the training loss, so an arm may win by overfitting less": (
                len(setting.arms) > 1 and arm.overfits
            ),
            WEAK_RECIPE: arm is setting.control and setting.control_keeps_up,
            "A learning rate below the largest stable one failed": (
                not setting.comparison and any(curve.fails_below_stable for curve in arm.curves.values())
            ),
            "Not compared with the baseline, whose loss is of another task or other images": not is_comparable,
            "Not yet scored on fresh seeds; run the same `compare` again": setting.comparison and not arm.scored,
            "Not compared, because the baseline is refused there or has no result for its seeds": is_unpaired,
            "Not all seeds are tested yet; add --test": arm.scored and is_tested and not arm.scores("test/loss"),
            f"The test scores are of the split called {test_split}": test_split and not is_test(test_split),
            "The scores are of the test set. To tune without it, set data.holdout": arm.validates_on_test,
            "Some trials kept no record of their imported code, and are taken to have had the same": any(
                r.record.config.get("imports") and r.data and "code" not in r.fingerprints for r in results
            ),
            "Release 0.1.0 scaled Fixup's q, k and v by B^(−1/2), not B^(−1/6), so run these again": is_old_fixup,
            f"{len(arm.repeats)} trial(s) are left out as repeats of a config and seed": arm.repeats,
            f"The model is {summary.proxy and replace(summary.proxy, flops_share=None)}": summary.proxy,
            f"Note that {summary.bottleneck}": summary.bottleneck,
        }
        for text in filter(holding.get, holding):
            about_arms.setdefault(text, {}).setdefault(setting, []).append(arm.name)
    results = analysis.results
    missing = [result.status for result in results if result.loss is None]
    counts = ", ".join(f"{missing.count(status)} {status}" for status in dict.fromkeys(missing))
    found = [f"{len(missing)} of {len(results)} trials have no result ({counts}), and are in no mean."] * bool(missing)
    found += [f"{text}: {_listed(of, len(analysis.arms))}." for text, of in about_arms.items()]
    if not all(are_same_images(r.data for arm in s.arms for r in arm.results if r.data) for s in analysis.settings):
        found.append("The trials did not all train and validate on the same images.")
    found += [f"The zoo refused {len(analysis.refused)} trial(s), which are left out."] * bool(analysis.refused)
    for result in analysis.refused_first:
        found.append(f"The first trial, {label(result.record.parameters)}, is refused, so the baseline is the next.")
    if analysis.set_aside:
        found.append(set_aside(len(analysis.set_aside)))
    return found
