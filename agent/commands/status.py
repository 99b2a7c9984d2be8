"""The `ids-agent status` command."""

from agent.commands._options import ConfigFileOption, StateDirOption
from common.cli.app import JsonOption


def status(config: ConfigFileOption = None, state_dir: StateDirOption = None, as_json: JsonOption = False) -> None:
    """Show the gateway's health, its model, its labeled flows and the privacy budget that they have spent."""
    import json

    from agent.config import load_config
    from agent.status.report import build_status_report, format_status
    from common.text import format_key_values

    report = build_status_report(load_config(config, state_dir=state_dir), has_config_file=config is not None)
    print(json.dumps(report) if as_json else format_key_values(format_status(report)))
