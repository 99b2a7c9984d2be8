"""Aggregation of the clients' model deltas into one."""

import numpy as np

from common.federation.fedplus import compute_global_weight
from common.federation.job_config import JobConfig
from common.federation.payloads import Vector

_WEISZFELD_ITERATION_COUNT = 20


def aggregate_updates(job: JobConfig, model_deltas: Vector, example_counts: Vector) -> Vector:
    """Return the mean of `model_deltas` weighted by `example_counts`, or the smoothed median that `job.method` names.

    `model_deltas` has one row per client. The geometric and coordinate-wise medians are iteratively reweighted means.
    """
    if job.method not in ("fedgeomed+", "fedcomed+"):
        return example_counts @ model_deltas / example_counts.sum()
    center = np.median(model_deltas, axis=0)
    for _ in range(_WEISZFELD_ITERATION_COUNT):
        weights = np.array(
            [
                example_count * compute_global_weight(job, delta - center)
                for delta, example_count in zip(model_deltas, example_counts, strict=True)
            ]
        ).reshape(len(model_deltas), -1)
        center = (weights * model_deltas).sum(0) / weights.sum(0)
    return center
