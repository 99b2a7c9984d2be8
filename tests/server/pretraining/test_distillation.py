import numpy as np

from server.pretraining import distillation
from tests.support.dataset_factory import make_dataset


def test_undersampling_caps_large_stratum():
    strata = np.concatenate([np.zeros(90_000, int), np.repeat(np.arange(1, 40), 10)])
    undersampled = distillation.undersample_dataset(
        make_dataset(np.arange(len(strata)), label="ddos", stratum=strata), seed=0
    )
    assert undersampled.metadata["stratum"].value_counts(sort=True)["count"].to_list() == [1000] + [10] * 39


def test_public_sample_is_distinct_and_covers_small_strata():
    labels = ["benign"] * 10_005 + ["dos"] * 6
    strata = ["large"] * 10_000 + ["small"] * 5 + ["attack"] * 6
    sample = distillation.sample_public_rows(
        make_dataset([*range(10_005), 1, 1, 1, 2, 2, 3], label=labels, stratum=strata), seed=0
    )
    assert dict(sample.metadata["stratum"].value_counts().rows()) == {"large": 1995, "small": 5, "attack": 3}
