"""numba decorators, intrinsics and hashing. No other package uses numba's private API."""
