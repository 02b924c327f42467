"""Sorts the runs under a folder into studies, their settings, and the arms of each."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import UserError
from ..names import suggest
from ..runs.grouping import Arm, Groups
from ..runs.labels import short_key, without_keys
from ..runs.results import Result, read_results
from .arms import CONTROL, ArmAnalysis
from .setting import Setting


class Analysis:
    """Each study is judged by itself, so that what lies beside it changes nothing. `as_one` joins the sweeps."""

    def __init__(
        self,
        results: Sequence[Result],
        baseline: str | None = None,
        names: Mapping[str, str] | None = None,
        as_one: bool = False,
    ) -> None:
        self.set_aside = [result for result in results if result.record.is_set_aside]
        self.refused = [result for result in results if result.status == "refused"]
        studies: dict[str, list[Result]] = {}
        for result in results:
            if not result.record.is_set_aside:
                studies.setdefault("" if as_one and not result.record.comparison else result.study, []).append(result)
        self.name = ", ".join(dict.fromkeys(filter(None, (r.record.sweep for own in studies.values() for r in own))))
        self.settings: list[Setting] = []
        self.refused_first: list[Result] = []  # of the studies whose baseline would have been a refused arm
        is_found = baseline is None
        for place, (key, own) in enumerate(sorted(studies.items())):
            if accepted := [result for result in own if result.status != "refused"]:
                title = (Path(key).name or f"runs {place + 1}") * (len(studies) > 1)
                title = key if [Path(other).name for other in studies].count(title) > 1 else title
                comparison = accepted[0].record.comparison
                renamed = (comparison.names if comparison else {}) | dict(names or {})
                texts = [*filter(None, [baseline, comparison.baseline if comparison else None]), None]
                text, found = next((t, each) for t in texts if (each := _settings(title, accepted, t, renamed)))
                is_found |= text == baseline
                self.settings += found
                self.refused_first += own[:1] * (own[0].status == "refused" and text is None)
        if not self.settings:
            why = f"The zoo refused every one. The first: {self.refused[0].problem}" if self.refused else ""
            raise UserError(f"There is no trial at the length last asked for. {why}".strip())
        known = dict.fromkeys(name for arm in self.arms for name in (arm.own_name, arm.id))
        if not is_found:
            listed = "; ".join(list(dict.fromkeys(arm.name for arm in self.arms))[:20])
            raise UserError(f"--baseline: {baseline!r} is neither an arm nor a key=value of one. The arms: {listed}.")
        if unknown := [old for old in names or {} if old not in known]:
            raise UserError(f"--name: no arm is called {unknown[0]!r}.{suggest(unknown[0], known)}")

    @property
    def pairs(self) -> list[tuple[Setting, ArmAnalysis]]:
        return [(setting, arm) for setting in self.settings for arm in setting.arms]

    @property
    def arms(self) -> list[ArmAnalysis]:
        return [arm for _, arm in self.pairs]

    @property
    def results(self) -> list[Result]:
        return list({id(result): result for arm in self.arms for result in arm.results}.values())


def _settings(study: str, results: list[Result], baseline: str | None, names: Mapping[str, str]) -> list[Setting]:
    """Returns none if the baseline fits no arm. With `key=value`, each arm meets its counterpart with that value."""
    comparison, groups = results[0].record.comparison, Groups(results)
    text, keys = next((old for old, new in names.items() if new == baseline), baseline), groups.setting_keys()
    keys = groups.across if text and not without_keys(text, keys) else keys  # as in model.depth=12
    arms, text = groups.arms(keys), text and without_keys(text, keys)

    def is_named(arm: Arm) -> bool:
        return arm.settings == arms[0].settings if text is None else text in (arm.name, arm.short_name, arm.given_name)

    wanted: dict[str, str] = {}
    if text is not None and not any(map(is_named, arms)):
        spellings = {spelling: key for arm in arms for key in arm.settings for spelling in (key, short_key(key))}
        wanted = {spellings.get(key, key): value for key, _, value in (word.partition("=") for word in text.split())}
        arms = groups.arms([*keys, *(key for key in dict.fromkeys(spellings.values()) if key not in wanted)])

    def is_baseline(arm: Arm) -> bool:
        typed = arm.results[0].record.parameters  # as in the sweep file; in another family it may resolve differently
        if comparison and comparison.order and text is None and comparison.arm_place(typed) == 0:
            return True
        return all(v in (arm.settings.get(k), typed.get(k)) for k, v in wanted.items()) if wanted else is_named(arm)

    settings = []
    for values in dict.fromkeys(tuple(arm.setting.items()) for arm in arms):
        own = [arm for arm in arms if tuple(arm.setting.items()) == values]
        designs = [ArmAnalysis(arm, names) for arm in own]
        if len({arm.name for arm in designs}) < len(designs):
            raise UserError("--name: two arms would have the same name.")
        first = next(filter(is_baseline, own), None)
        cut = groups.one_block_twin(first) if first else None
        control = next((each for each, arm in zip(designs, own, strict=True) if arm.results is cut), None)
        if cut and not control:
            control = ArmAnalysis(Arm(CONTROL, {}, cut, CONTROL, {}, dict(values)), names)
        chosen = next((each for each, arm in zip(designs, own, strict=True) if arm is first), None)
        settings.append(Setting(study, dict(values), designs, chosen, control, comparison))
    return settings if any(setting.baseline for setting in settings) else []


def read_analysis(
    paths: Sequence[Path], baseline: str | None = None, names: Mapping[str, str] | None = None
) -> Analysis:
    """Sweeps that are named side by side are taken as parts of one."""
    return Analysis(read_results(paths), baseline, names, as_one=len(paths) > 1)
