"""Principals, password hashing and login rate limiting."""
