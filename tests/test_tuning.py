"""The search for a learning rate and the verdict, on losses from a formula."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from normzoo.experiments.agenda import Agenda, TrialKey
from normzoo.experiments.question import TUNING_TRIALS
from normzoo.experiments.tuning import SEARCHES, Choice, Search, tune
from normzoo.reports.choice import Outcome, chosen_rung
from normzoo.reports.verdicts import judge

PRIOR = 2.3


def outcome(doublings, cliff=3.0, floor=1.3):
    """At this distance from the best learning rate. Past the cliff it diverges."""
    if doublings > cliff:
        return Outcome(2.5, 0, diverged=True)
    gain = (PRIOR - floor) * math.exp(-((doublings / 4) ** 2))
    return Outcome(PRIOR - gain, gain * (gain > 0.02))


@given(best=st.floats(-7, 7), cliff=st.floats(1, 8))
def test_from_a_hundred_times_off_it_ends_within_a_factor_of_two(best, cliff):
    search = Search()
    tune([search], TUNING_TRIALS, lambda _, choice: outcome(choice.rung - best, cliff))
    assert abs(search.chosen.rung - best) <= 1


@given(bests=st.lists(st.floats(-12, 12), min_size=2, max_size=4))
def test_arms_get_equal_effort_until_each_best_is_interior_and_its_upper_edge_is_known(bests):
    searches = [Search() for _ in bests]
    tune(searches, 40, lambda arm, choice: outcome(choice.rung - bests[arm]))
    assert len({len(search.ladders[0]) for search in searches}) == 1
    for search, best in zip(searches, bests, strict=True):
        tried, rung = search.ladders[0], search.best.rung
        assert abs(rung - best) <= 0.5 + 1e-9 and {rung - 1, rung + 1} <= tried.keys() and len(tried) < 16
        usable = [each for each, result in tried.items() if result.gain >= 0.8 * tried[rung].gain]
        assert max(usable) + 1 in tried


@given(best=st.floats(-9, 9), cliff=st.floats(1, 8))
def test_an_unbroken_ladder_has_no_gap_and_shows_both_ends_of_the_usable_range(best, cliff):
    search = Search(kind="unbroken")
    tune([search], 40, lambda _, choice: outcome(choice.rung - best, cliff))
    rungs, gains = sorted(search.ladders[0]), {rung: outcome(rung - best, cliff).gain for rung in range(-20, 20)}
    usable = [rung for rung, gain in gains.items() if gain >= 0.8 * max(gains.values())]
    assert rungs == list(range(rungs[0], rungs[-1] + 1)) and rungs[0] < usable[0] and usable[-1] < rungs[-1]
    assert abs(search.chosen.rung - best) <= 1


@pytest.mark.parametrize(
    ("kind", "ladders"),
    [("near", [[-1, 0, 1], [-1, 0, 1, 2, 3]]), ("unbroken", [[-2, -1, 0, 1, 2], [-1, 0, 1, 2, 3, 4]])],
)
def test_the_walking_searches_spend_no_trial_on_an_arm_that_is_done(kind, ladders):
    searches, bests = [Search(kind=kind), Search(kind=kind)], [0, 2]
    tune(searches, 40, lambda arm, choice: outcome(choice.rung - bests[arm]))
    assert [sorted(search.ladders[0]) for search in searches] == ladders


@pytest.mark.parametrize("kind", SEARCHES)
def test_each_value_of_a_tuned_key_gets_its_own_learning_rate(kind):
    search, bests, floors = Search(values=3, kind=kind), [0, 2, -1], [1.3, 1.2, 1.4]
    tune([search], 30, lambda _, c: outcome(c.rung - bests[c.place], floor=floors[c.place]))
    assert search.best == Choice(place=1, rung=2)


@pytest.mark.parametrize("kind", SEARCHES)
def test_it_never_goes_below_the_schedules_floor_or_above_a_divergence(kind):
    search = Search(lowest=-5, kind=kind)
    tune([search], 30, lambda *_: Outcome(2.5, 0, diverged=True))
    assert sorted(search.ladders[0]) == [-5, -4, 0]


@pytest.mark.parametrize("kind", SEARCHES)
def test_a_faint_gain_far_above_the_best_does_not_end_the_search(kind):
    search = Search(kind=kind)
    tune([search], TUNING_TRIALS, lambda _, c: outcome(c.rung + 7) if c.rung else Outcome(2.27, 0.03))
    assert search.chosen.rung == -7


@given(
    kind=st.sampled_from(SEARCHES),
    bests=st.lists(st.floats(-6, 6), min_size=2, max_size=4),
    rounds=st.integers(3, 12),
    values=st.integers(1, 2),
    random=st.randoms(use_true_random=False),
)
def test_trials_that_end_in_any_order_are_those_of_whole_rounds(kind, bests, rounds, values, random):
    def result(key):
        return outcome(key.choice.rung - bests[key.arm], floor=1.3 + 0.1 * math.sin(hash(key)))  # with noise

    searches, in_rounds = [Search(values, kind=kind) for _ in bests], {}
    for _ in range(rounds):
        wanted = [search.wanted() for search in searches]
        for arm, search in enumerate(searches if any(wanted) else []):
            if choice := wanted[arm] or search.spare():
                key = TrialKey(arm, choice, 0)
                search.ladders.setdefault(choice.place, {})[choice.rung] = in_rounds[key] = result(key)
    fresh = {TrialKey(arm, search.chosen, seed) for arm, search in enumerate(searches) for seed in (1, 2)}

    expected, outcomes = in_rounds.keys() | fresh, {}
    while (agenda := Agenda(searches, rounds, range(3), outcomes)).due:
        assert set(agenda.due) <= expected - outcomes.keys()
        assert len(expected) - len(outcomes) <= sum(agenda.most_left) <= len(bests) * (rounds + 2) - len(outcomes)
        key = random.choice(agenda.due)
        outcomes[key] = result(key)
    assert outcomes.keys() == expected and not any(agenda.most_left)


@pytest.mark.parametrize(("kind", "seeds"), [("near", [1, 2]), ("unbroken", [1, 2]), ("stride", [])])
def test_an_arm_goes_as_far_as_it_can_while_anothers_first_trial_runs(kind, seeds):
    searches, outcomes = [Search(kind=kind), Search(kind=kind)], {}
    while due := Agenda(searches, 40, range(3), outcomes).due[1:]:
        outcomes |= {key: outcome(key.choice.rung) for key in due}
    assert {key.arm for key in outcomes} == {1} and {-1, 0, 1} <= {key.choice.rung for key in outcomes}
    assert [key.seed for key in outcomes if key.seed] == seeds  # under stride, a spare trial may yet change its choice


@pytest.mark.parametrize(
    ("losses", "rung"),
    [
        ([1.70, 1.62, 1.63, 1.60, 2.3], 2),  # luck beside a cliff
        ([1.9, 1.8, 1.7, 1.6, 2.3], 3),  # no other is close
        ([1.70, 1.62, 1.63, 1.60], 3),  # at the edge, where the report says so
    ],
)
def test_of_close_rungs_it_chooses_the_one_with_the_best_neighbours(losses, rung):
    assert chosen_rung({place: Outcome(loss, PRIOR - loss) for place, loss in enumerate(losses)}) == rung


NOISE = [-0.02, -0.01, 0.0, 0.01, 0.02]


@pytest.mark.parametrize(
    ("mean", "margin", "word"),
    [(-0.1, 0.01, "better"), (0.1, 0.01, "worse"), (0.0, 0.05, "equivalent"), (0.04, 0.01, "undecided")],
)
def test_a_verdict_rests_on_students_interval_with_bonferronis_correction(mean, margin, word):
    differences = [mean + each for each in NOISE]
    verdict = judge(differences, comparisons=4, margin=margin)
    low, high = stats.ttest_1samp(differences, 0).confidence_interval(1 - 0.05 / 4)
    assert (verdict.word, verdict.difference.margin) == (word, pytest.approx((high - low) / 2))


def test_undecided_says_how_many_more_seeds_would_decide():
    differences = [0.03 + each for each in NOISE]

    def half_width(count):
        return stats.t.ppf(0.975, count - 1) * stats.tstd(differences) / math.sqrt(count)

    count = 5 + judge(differences, 1, 0.01).more_seeds
    assert half_width(count) < 0.03 - stats.tstd(differences) < half_width(count - 1)
    assert str(judge([0.012 + each for each in NOISE], 1, 0.01)) == "undecided; luck in the tuning could explain it"
    assert str(judge([1.0, 1.1, 1.2], 1, 0.01)) == "undecided; about 2 more seeds"
