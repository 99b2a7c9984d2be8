import pytest

from server.auth.rate_limit import LoginRateLimiter


@pytest.mark.parametrize(
    ("attempts", "expected_count"),
    [
        pytest.param([("ana", "x")] * 200, 5, id="per user and address"),
        pytest.param([(f"user{index}", "x") for index in range(200)], 25, id="per address"),
        pytest.param([("ana", f"host{index}") for index in range(200)], 100, id="per user"),
    ],
)
def test_rate_limiter_blocks_only_the_offender_until_the_window_ends(attempts, expected_count):
    limiter = LoginRateLimiter()
    assert sum(not limiter.reserve_attempt(*attempt, now=0) for attempt in attempts) == expected_count
    assert limiter.reserve_attempt(*attempts[0], now=299) == 1
    assert limiter.reserve_attempt("bo", "home", now=299) == 0
    assert limiter.reserve_attempt(*attempts[0], now=300) == 0
