"""The `ids-server status` command."""

from common.cli.app import JsonOption
from server.commands._options import StateDirOption


def status(state_dir: StateDirOption = None, as_json: JsonOption = False) -> None:
    """Show the SOC's model, gateways and recent jobs."""
    import json

    from common.text import format_key_values
    from server.commands._formatting import format_soc_status
    from server.operations.status import get_soc_status

    report = get_soc_status(state_dir)
    print(json.dumps(report) if as_json else format_key_values(format_soc_status(report)))
