"""The `ids-server revoke` command."""

from typing import Annotated

import typer

from server.commands._options import StateDirOption


def revoke(name: Annotated[str, typer.Argument(help="The gateway.")], state_dir: StateDirOption = None) -> None:
    """Revoke a gateway's access to the fleet, immediately."""
    from server.commands._formatting import append_broker_notice
    from server.operations.enrollment import EnrollmentOperations

    with EnrollmentOperations.open_as_local_user(state_dir) as enrollment:
        is_broker_reloaded = enrollment.revoke_gateway(name)
    print(append_broker_notice(f"Revoked {name}.", is_broker_reloaded))
