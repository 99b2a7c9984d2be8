"""Sliding-window rate limiting of failed logins.

The lowest limit applies to one username from one address, so that a few attempts from another address cannot lock a
user out.
"""

from collections import deque
from typing import NamedTuple

WINDOW_SECONDS = 300
MAX_ATTEMPTS_PER_USER_AND_ADDRESS = 5
MAX_ATTEMPTS_PER_ADDRESS = 25
MAX_ATTEMPTS_PER_USER = 100
MAX_TOTAL_ATTEMPTS = 2000  # more than one core can hash per window; bounds the hashing queue and the attempt history


class _Attempt(NamedTuple):
    timestamp: float
    username: str
    address: str


class LoginRateLimiter:
    def __init__(self) -> None:
        self._attempts: deque[_Attempt] = deque()

    def reserve_attempt(self, username: str, address: str, now: float) -> float:
        """Return the seconds until an attempt is allowed.

        If that is 0, the attempt is counted before its password is verified, so that concurrent attempts count too.
        """
        while self._attempts and self._attempts[0].timestamp <= now - WINDOW_SECONDS:
            self._attempts.popleft()
        user_attempts = [attempt for attempt in self._attempts if attempt.username == username]
        limits = (
            (MAX_ATTEMPTS_PER_USER_AND_ADDRESS, [attempt for attempt in user_attempts if attempt.address == address]),
            (MAX_ATTEMPTS_PER_ADDRESS, [attempt for attempt in self._attempts if attempt.address == address]),
            (MAX_ATTEMPTS_PER_USER, user_attempts),
            (MAX_TOTAL_ATTEMPTS, list(self._attempts)),
        )
        if window_starts := [attempts[-limit].timestamp for limit, attempts in limits if len(attempts) >= limit]:
            return max(window_starts) + WINDOW_SECONDS - now
        self._attempts.append(_Attempt(now, username, address))
        return 0

    def reset_attempts(self, username: str, address: str) -> None:
        self._attempts = deque(
            attempt for attempt in self._attempts if (attempt.username, attempt.address) != (username, address)
        )
