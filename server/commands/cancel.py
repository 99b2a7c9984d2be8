"""The `ids-server cancel` command."""

from server.commands._options import StateDirOption


def cancel(state_dir: StateDirOption = None) -> None:
    """End the running job. The fleet keeps its model, and no privacy is refunded."""
    from server.operations.jobs import JobOperations

    with JobOperations.open_as_local_user(state_dir) as jobs:
        print(f"Cancelled job {jobs.cancel_open_job()}.")
