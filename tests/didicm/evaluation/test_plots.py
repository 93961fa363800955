import warnings

import numpy as np
from support import picture

from discreta.didicm.evaluation import plots
from discreta.report import plotting, to_png


def trajectory(classes, label):
    probs = np.tile(np.linspace(0.3, 0, len(classes)), (2, 1, 1))
    return plots.trajectories([picture(0)], np.array([label]), [1, 0], probs, classes)


def test_the_trajectory_shows_the_true_class_however_unlikely_it_is():
    legend = trajectory(list("abcdefgh"), 7).axes[1].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == list("abcdh")


def test_characters_that_the_font_lacks_give_one_warning_at_most():
    with warnings.catch_warnings(record=True) as caught, plotting():
        warnings.simplefilter("always")
        for _ in range(2):
            to_png(trajectory(["猫", "犬", "새", "बिल्ली"], 0))
    assert len(caught) <= 1
