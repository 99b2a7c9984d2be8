"""The `ids-server token` command."""

from typing import Annotated

import typer

from server.commands._options import StateDirOption


def token(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The token's name.", show_default=False)] = None,
    revoke: Annotated[bool, typer.Option("--revoke", help="Revoke the token immediately.")] = False,
    state_dir: StateDirOption = None,
) -> None:
    """Make a token for the JSON API, and print it. With no name, list the tokens' names."""
    from common.errors import ConfigError
    from server.operations.accounts import AccountOperations

    if revoke and name is None:
        raise ConfigError("give the name of the token to revoke")
    with AccountOperations.open_as_local_user(state_dir) as accounts:
        if name is None:
            print(*accounts.list_token_names(), sep="\n")
        elif revoke:
            accounts.revoke_token(name)
            typer.echo(f"Revoked {name}.", err=True)
        else:
            secret = accounts.add_token(name)
            typer.echo("Send it as `Authorization: Bearer TOKEN`. It is shown only now:", err=True)
            print(secret)
