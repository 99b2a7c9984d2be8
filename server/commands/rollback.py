"""The `ids-server rollback` command."""

from typing import Annotated

import typer

from server.commands._options import StateDirOption


def rollback(
    version: Annotated[int | None, typer.Argument(help="The model version.", show_default="the one before")] = None,
    state_dir: StateDirOption = None,
) -> None:
    """Restore an earlier model across the fleet. It ends a running job, and refunds no privacy."""
    from server.operations.model_registry import ModelOperations

    with ModelOperations.open_as_local_user(state_dir) as models:
        record = models.roll_back_model(version)
    print(f"Version {record.restored_from} is the fleet's model again, as version {record.version}.")
