import numpy as np

from discreta.data.order import BucketOrder, ShuffledOrder


def test_batches_are_full_and_each_epoch_is_a_new_permutation():
    for count, size in [(7, 3), (3, 8), (12, 4)]:
        order = ShuffledOrder(count, size, seed=0)
        epochs = np.concatenate([order.indices(step) for step in range(count)]).reshape(size, count)
        assert (np.sort(epochs) == np.arange(count)).all()
        assert len(np.unique(epochs, axis=0)) > 1
        assert np.array_equal(ShuffledOrder(count, size, seed=0).indices(2), order.indices(2))


def test_repeated_augmentation_shows_an_image_three_times_in_a_row():
    batch = ShuffledOrder(30, 6, seed=0, repeats=3).indices(1)
    assert len(set(batch[:3])) == len(set(batch[3:])) == 1
    assert batch[0] != batch[3]


def test_an_epoch_of_buckets_shows_each_sample_once_within_its_budget():
    buckets, sizes = [np.arange(10), np.arange(10, 11), np.arange(11, 20)], [4, 4, 2]
    order = BucketOrder(buckets, sizes, seed=0)
    batches = [order.indices(order.steps_per_epoch + i) for i in range(order.steps_per_epoch)]
    assert sorted(np.concatenate(batches)) == list(range(20))
    for batch in batches:
        assert any(
            set(batch) <= set(b) and len(batch) <= n for b, n in zip(buckets, sizes, strict=True)
        )
