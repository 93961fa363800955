import pytest
import torch

from discreta.didicm.probe.agreement import Sample
from discreta.didicm.probe.labels import SoftLabels
from discreta.didicm.probe.review import Review

COUNT = 3000
CLASSES = 10


def seen(apart):
    """Return the true classes, and the calibrated logits of Gaussian classes so far apart."""
    torch.manual_seed(0)
    truth = torch.arange(COUNT) % CLASSES
    return truth, apart * (torch.randn(COUNT, CLASSES) + apart * torch.eye(CLASSES)[truth])


def review(logits, given, share=None, earlier=None):
    everyone = torch.ones(COUNT, dtype=torch.bool)
    sample = Sample.of(logits, given, torch.full((CLASSES,), 1 / CLASSES), everyone, earlier)
    undecided = everyone if earlier is None else earlier < 0
    return Review.of(sample.estimate(share), logits, given, undecided)


def f1(found, is_wrong):
    return 2 * is_wrong[found.suspects].sum() / (len(found.suspects) + is_wrong.sum())


@pytest.mark.parametrize("slips", [0.3, 0.7])
def test_slips_to_plausible_classes_are_counted_and_found(slips):
    truth, logits = seen(3.0)
    again = torch.multinomial((logits / 3).softmax(1), 1).flatten()
    given = torch.where(torch.rand(COUNT) < slips, again, truth)
    found = review(logits, given)
    assert found.estimate == pytest.approx(int((given != truth).sum()), rel=0.25)
    assert f1(found, given != truth) > 0.7


def test_decisions_are_never_listed_and_put_a_wrong_estimate_right():
    truth, logits = seen(2.5)
    given = torch.where(torch.rand(COUNT) < 0.1, torch.randint(CLASSES, (COUNT,)), truth)
    before = review(logits, given, share=0.2)
    is_decided = torch.isin(torch.arange(COUNT), before.suspects[::3])
    now = torch.where(is_decided, truth, given)
    after = review(logits, now, 0.2, torch.where(is_decided, given, -1))
    left = int((now != truth).sum())
    assert before.wrong[~is_decided].sum() > 1.8 * left
    assert after.estimate == pytest.approx(left, rel=0.25)
    assert not is_decided[after.suspects].any()


def test_the_probabilities_of_labels_that_are_wrong_at_random_are_calibrated():
    truth, logits = seen(2.5)
    given = torch.where(torch.rand(COUNT) < 0.2, torch.randint(CLASSES, (COUNT,)), truth)
    found = review(logits, given)
    for part in found.wrong.argsort(descending=True)[:900].split(300):
        share = (given != truth)[part].float().mean()
        assert float(found.wrong[part].mean()) == pytest.approx(float(share), abs=0.06)
    assert review(logits, given, share=0.3).estimate == pytest.approx(0.3 * COUNT, rel=0.05)


@pytest.mark.parametrize("apart", [0.7, 1.2])
def test_a_weak_model_finds_nothing_in_clean_labels_even_if_it_is_sometimes_wildly_sure(apart):
    truth, logits = seen(apart)
    logits = logits * (0.5 * torch.randn(COUNT, 1)).exp()
    assert (logits.argmax(1) == truth).float().mean() < 0.45
    assert len(review(logits, truth).suspects) == 0


def test_a_small_class_loses_no_more_images_than_wrong_labels_could_have_brought_it():
    given = torch.tensor([0] * 40 + [1] * 10)
    wrong = torch.cat([torch.full((40,), 0.01), torch.linspace(0.99, 0.5, 10)])
    found = Review(given, wrong, SoftLabels.hard(1 - given, 2), torch.tensor([1.0, 2.0]))
    kept = found.within_quota()[:]
    assert float(kept[40:, 0].sum()) == pytest.approx(2, abs=0.01)
    assert kept[40:, 0].argmax() == 0
    torch.testing.assert_close(kept[:40], found.labels[:40])
