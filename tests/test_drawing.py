import itertools

import pytest

from normzoo.reports.drawing import create_panels, set_log_x


@pytest.mark.parametrize("low", [1.56e-5, 1.25e-4, 5e-4])
@pytest.mark.parametrize("doublings", [2, 4, 6, 10])
def test_a_ladder_of_learning_rates_has_two_labels_or_more_and_none_overlap(low, doublings):
    figure, (axes, _) = create_panels(2)
    axes.plot([low, low * 2**doublings], [1, 2])
    set_log_x(axes)
    figure.draw_without_rendering()
    left, right = axes.get_xlim()
    labels = [label for label in axes.get_xticklabels(which="both") if left <= label.get_position()[0] <= right]
    boxes = [label.get_window_extent() for label in labels if label.get_text()]
    assert len(boxes) >= 2 and not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
