"""The `ids-agent enroll` command."""

from pathlib import Path
from typing import Annotated

import typer

from agent.commands._options import ConfigFileOption, StateDirOption


def enroll(
    bundle: Annotated[Path, typer.Argument(help="The file that `ids-server enroll` wrote.")],
    config: ConfigFileOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Join a SOC's fleet."""
    from agent.config import load_config
    from agent.fleet.enrollment import enroll_gateway
    from common.storage.lock import is_service_running

    state_directory = load_config(config, state_dir=state_dir).state_dir
    identity = enroll_gateway(state_directory, bundle)
    print(f"Enrolled as {identity.name}, with the broker at {identity.broker}. {bundle} holds a secret key: delete it.")
    if is_service_running(state_directory):
        print("Restart `ids-agent start` for this to take effect.")
