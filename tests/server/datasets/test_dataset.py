import numpy as np

from server.datasets.dataset import compute_row_fingerprints
from tests.support.dataset_factory import make_dataset


def test_holdout_split_keeps_equal_rows_together():
    training, holdout = make_dataset(np.repeat(np.arange(200), 5)).split_holdout(0.1, seed=0)
    assert (len(training), len(holdout)) == (900, 100)
    assert not {*training.values.flat} & {*holdout.values.flat}


def test_fingerprint_ignores_low_order_digits():
    first, rounded, other = compute_row_fingerprints(
        np.array([[666666.6666667, 0.0], [666666.7, -0.0], [667666.0, 0.0]])
    )
    assert first == rounded != other


def test_holdout_takes_whole_captures_and_drops_training_duplicates():
    values = np.arange(200)
    values[::10] = 0  # every capture contains this row
    training, holdout = make_dataset(values, group=np.arange(200) // 10).split_holdout(0.1, seed=0)
    assert holdout.metadata["group"].value_counts()["count"].to_list() == [9, 9]
    assert not {*training.metadata["group"]} & {*holdout.metadata["group"]}


def test_dominant_group_stays_in_training():
    for seed in range(10):
        assert 0 not in make_dataset([0] * 90 + [*range(1, 11)]).split_holdout(0.5, seed)[1].values
