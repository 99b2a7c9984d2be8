import numpy as np

from server.federation.robustness import clip_to_median_norm


def test_clip_to_median_norm_bounds_example_count_and_delta():
    deltas, example_counts = clip_to_median_norm(
        np.float32([[1], [1], [1], [1], [1e9]]), np.float32([5000, 5000, 5000, 1e9, 5000]), max_update_norm_ratio=2
    )
    assert example_counts.tolist() == [5000, 5000, 5000, 20_000, 5000]
    np.testing.assert_allclose(deltas[:, 0] * example_counts, [5000, 5000, 5000, 10_000, 10_000])
