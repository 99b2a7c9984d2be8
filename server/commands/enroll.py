"""The `ids-server enroll` command."""

from pathlib import Path
from typing import Annotated

import typer

from server.commands._options import StateDirOption


def enroll(
    name: Annotated[str, typer.Argument(help="The gateway's name, such as baggage-1.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The bundle.", show_default="NAME.bundle")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Give an enrolled gateway a new key.")] = False,
    state_dir: StateDirOption = None,
) -> None:
    """Add a gateway, and write the bundle that it joins with."""
    from server.operations.enrollment import EnrollmentOperations

    bundle_path = output or Path(f"{name}.bundle")
    with EnrollmentOperations.open_as_local_user(state_dir) as enrollment:
        enrollment.register_gateway(name, bundle_path, replace)
    print(f"Wrote {bundle_path}, which holds a secret key. On the gateway, run: ids-agent enroll {bundle_path}")
