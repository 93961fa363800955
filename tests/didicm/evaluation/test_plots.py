import warnings

import numpy as np
import pytest
from support import picture

from discreta import report
from discreta.didicm.evaluation import plots
from discreta.report import plotting, to_png


def trajectory(classes, label):
    probs = np.tile(np.linspace(0.3, 0, len(classes)), (2, 1, 1))
    return plots.trajectories([picture(0)], np.array([label]), [1, 0], probs, classes)


def test_the_trajectory_shows_the_true_class_however_unlikely_it_is():
    legend = trajectory(list("abcdefgh"), 7).axes[1].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == list("abcdh")


def test_trajectories_run_from_the_surest_to_the_least_sure():
    ends = np.array([[0.6, 0.2, 0.2], [0.0, 0.1, 0.9], [0.3, 0.4, 0.3]])
    probs = np.stack([np.full((3, 3), 1 / 3), ends])
    figure = plots.trajectories([picture(0)] * 3, np.arange(3), [1, 0], probs, list("abc"))
    assert [axes.get_title() for axes in figure.axes[::2]] == ["label: b", "label: a", "label: c"]


@pytest.mark.parametrize(("names", "count"), [(["a", "é"], 0), (["\U0010fffc", "\U0010fffd"], 1)])
def test_characters_that_every_font_lacks_give_exactly_one_warning(names, count):
    report._warn_of_fonts.cache_clear()
    with warnings.catch_warnings(record=True) as caught, plotting():
        warnings.simplefilter("always")
        for _ in range(2):
            to_png(trajectory(names, 0))
    assert ["fonts lack" in str(warning.message) for warning in caught] == [True] * count
