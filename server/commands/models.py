"""The `ids-server models` command."""

from common.cli.app import JsonOption
from server.commands._options import StateDirOption


def models(state_dir: StateDirOption = None, as_json: JsonOption = False) -> None:
    """List the fleet's model versions. The last one is live."""
    import json

    from common.text import format_key_values
    from server.commands._formatting import format_model_version
    from server.operations.status import StatusOperations, describe_model_version

    with StatusOperations.open_as_local_user(state_dir) as operations:
        versions = [describe_model_version(record) for record in operations.get_status().model_versions]
    if as_json:
        print(json.dumps(versions))
    else:
        lines = [(str(version["version"]), line) for version in versions for line in format_model_version(version)]
        print(format_key_values(lines or [("None yet:", "`ids-server serve` releases the first")]))
