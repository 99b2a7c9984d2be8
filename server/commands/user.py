"""The `ids-server user` command."""

from typing import Annotated

import typer

from server.commands._options import StateDirOption


def user(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", show_default=False)] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Give the user a new password, and log them out.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the user.")] = False,
    state_dir: StateDirOption = None,
) -> None:
    """Add a user of the console, and print their password. With no name, list the users."""
    from common.errors import ConfigError
    from server.operations.accounts import AccountOperations

    if (reset and remove) or ((reset or remove) and name is None):
        raise ConfigError("give a user's name, and either --reset or --remove")
    with AccountOperations.open_as_local_user(state_dir) as accounts:
        if name is None:
            print(*accounts.list_users(), sep="\n")
        elif remove:
            accounts.remove_user(name)
            typer.echo(f"Removed {name}.", err=True)
        else:
            password = accounts.reset_password(name) if reset else accounts.add_user(name)
            typer.echo(f"The password of {name}, who can change it in the console:", err=True)
            print(password)
