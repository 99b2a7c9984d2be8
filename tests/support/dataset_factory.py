"""Single-column datasets with chosen metadata."""

import numpy as np
import polars as pl

from server.datasets.dataset import Dataset, compute_row_fingerprints


def make_dataset(values, **metadata):
    values = np.float32(values).reshape(-1, 1)
    frame = pl.DataFrame(
        {"label": "benign", "source": "s", "stratum": "p", "group": compute_row_fingerprints(values)} | metadata
    )
    return Dataset("fedids", ("flow_duration",), values, frame.with_columns(raw_label="label"))
