"""Administration of console users and API tokens."""

from pathlib import Path

from server.operations.context import Operations


class AccountOperations(Operations):
    def list_users(self) -> list[str]:
        return self._stores.accounts.list_users()

    def add_user(self, username: str) -> str:
        """Return the new user's random password."""
        return self._stores.accounts.add_user(username)

    def add_initial_user(self) -> str | None:
        """If there is no user, add the initial one and return its password."""
        return self._stores.accounts.add_initial_user()

    def get_initial_password_path(self) -> Path | None:
        """Return the file that holds the initial user's password, or None once that password has been changed."""
        path = self._stores.accounts.initial_password_path
        return path if path.exists() else None

    def reset_password(self, username: str) -> str:
        """End the user's sessions, and return a new random password."""
        return self._stores.accounts.reset_password(username)

    def remove_user(self, username: str) -> None:
        self._stores.accounts.remove_user(username)

    def list_token_names(self) -> list[str]:
        return self._stores.accounts.list_token_names()

    def add_token(self, name: str) -> str:
        """Return the token's secret, of which only a hash is stored."""
        return self._stores.accounts.add_token(name)

    def revoke_token(self, name: str) -> None:
        self._stores.accounts.revoke_token(name)
