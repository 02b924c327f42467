"""The one rule, against scipy and by its properties."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from normzoo.reports.verdicts import Contrast, steps_to_reach, trend

NOISE = [-0.02, -0.01, 0.0, 0.01, 0.02]
BASELINE = dict.fromkeys(range(5), 1.0)
ORDER = ["better", "equivalent", "undecided", "worse"]


def arm(shift, noise=1.0):
    return {seed: 1 + shift + noise * each for seed, each in enumerate(NOISE)}


@pytest.mark.parametrize(
    ("mean", "margin", "word"),
    [(-0.1, 0.01, "better"), (0.1, 0.01, "worse"), (0.0, 0.05, "equivalent"), (0.025, 0.01, "undecided")],
)
def test_a_verdict_rests_on_students_interval_with_bonferronis_correction(mean, margin, word):
    verdict = Contrast(arm(mean), BASELINE, [{}] * 3).judge(margin)
    low, high = stats.ttest_1samp(NOISE, 0).confidence_interval(1 - 0.05 / 4)
    assert (verdict.word, verdict.difference.margin) == (word, pytest.approx((high - low) / 2))


def test_the_other_arms_lend_their_seeds_but_never_hide_an_arms_own_noise():
    def width(own, others):
        return Contrast(arm(0, own), BASELINE, [arm(0, others)] * 3).judge().difference.margin

    unit = stats.t.ppf(1 - 0.025 / 4, 8) * stats.sem(NOISE)
    assert width(1, 0.1) == pytest.approx(unit) and width(1, 1000) == pytest.approx(3 * unit)
    assert width(1, 2) == pytest.approx(unit * math.sqrt((1 + 4 / 2) / 2))  # half of the six pairs hold the baseline


def test_a_difference_that_the_tuning_seed_did_not_show_is_put_down_to_luck():
    words = [Contrast(arm(0.03), BASELINE).judge(tuning=each).word for each in (0.03, 0.3, 0.0)]
    assert words == ["worse", "worse", "undecided"]
    assert Contrast(arm(0.03), BASELINE).judge(were_tuned=True).word == "undecided"
    assert Contrast(arm(0.1), BASELINE).judge(tuning=-0.2).word == "worse"  # one seed cannot outvote five clear ones


def test_undecided_says_how_many_more_seeds_would_decide():
    def half_width(count):
        return stats.t.ppf(0.975, count - 1) * stats.tstd(NOISE) / math.sqrt(count)

    count = 5 + Contrast(arm(0.001), BASELINE).judge(0.01).more_seeds
    assert half_width(count) < 0.009 < half_width(count - 1)
    assert str(Contrast(arm(0.012), BASELINE).judge(0.01)) == "undecided"  # below one seed's noise
    assert str(Contrast({0: 2.0, 1: 2.1}, BASELINE).judge()) == "undecided; about 1 more seed"


def test_a_failed_seed_is_in_no_mean_and_counts_against_its_arm():
    verdict = Contrast(arm(0.3) | {4: math.nan}, BASELINE).judge()
    assert (verdict.word, verdict.difference.mean) == ("worse", pytest.approx(0.295))
    assert Contrast(arm(-0.3) | {4: math.nan}, BASELINE).judge().word == "undecided"
    assert Contrast(arm(0) | {2: math.nan}, BASELINE).judge(1).word == "undecided"
    assert Contrast(dict.fromkeys(range(5), math.nan), BASELINE).judge().word == "worse"
    assert Contrast(arm(-0.3), BASELINE | {0: math.nan}).judge().word == "better"


losses = st.lists(st.one_of(st.floats(0.95, 1.05), st.floats(1.2, 1.25), st.just(math.nan)), min_size=5, max_size=5)
scores = losses.map(lambda values: dict(enumerate(values)))


@given(scores, scores, st.lists(scores, max_size=3), st.floats(-0.3, 0.3), st.integers(0, 4), st.floats(0, 0.2))
def test_a_divergence_never_improves_a_verdict(own, baseline, others, shift, seed, margin):
    for theirs in (baseline, BASELINE):
        own = {key: value + shift for key, value in own.items()}
        before, after = (Contrast(each, theirs, others).judge(margin).word for each in (own, own | {seed: math.nan}))
        assert ORDER.index(after) >= max(ORDER.index(before), ORDER.index("undecided"))


@pytest.mark.parametrize(
    ("short", "full", "word"),
    [
        (0.1, 0.3, "grows"),
        (0.0, -0.2, "grows"),
        (0.3, 0.29, "steady"),
        (0.3, 0.1, "closes"),
        (-0.3, 0.005, "closes"),
        (-0.2, 0.2, "flips"),
        (0.03, 0.02, "unknown"),
    ],
)
def test_a_trend_is_a_test_of_the_change(short, full, word):
    assert trend(Contrast(arm(short, -1), BASELINE), Contrast(arm(full), BASELINE)) == word
    assert trend(Contrast(arm(short, -1), BASELINE), Contrast(arm(full) | {0: math.nan}, BASELINE)) == "unknown"


@pytest.mark.parametrize("steps", [40, 100, 170, 400, 1500])
def test_the_steps_that_a_loss_takes_are_read_off_the_curve(steps):
    curve = {n: 3 - 0.2 * math.log(n) for n in (100, 200, 400)}
    assert steps_to_reach(3 - 0.2 * math.log(steps), curve) == pytest.approx(steps)
    assert steps_to_reach(3 - 0.2 * math.log(1700), curve) is steps_to_reach(2, curve | {200: 1}) is None
