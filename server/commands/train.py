"""The `ids-server train` command."""

from pathlib import Path
from typing import Annotated

import typer

from common.cli.app import JsonOption
from server.commands._options import StateDirOption


def train(
    job: Annotated[
        Path | None, typer.Argument(help="The job's YAML file.", show_default="Fed+ with denoised Adam at ε = 1")
    ] = None,
    state_dir: StateDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start a federated job on the running SOC, and follow it. It goes on without this command, until `cancel`."""
    import json

    from common.config.loader import read_settings
    from common.federation.job_config import JobConfig
    from common.privacy.formatting import format_epsilon
    from server.commands._job_progress import submit_and_follow_job

    config = read_settings(job, JobConfig) if job else JobConfig()
    report = submit_and_follow_job(state_dir, config).to_external_dict()
    privacy_cost = f"ε = {format_epsilon(report['epsilon'])} on it, at δ = {report['delta']:g}"
    summary = f"Job {report['job']} {report['outcome']}. No flow spent more than {privacy_cost}."
    print(json.dumps(report) if as_json else summary)
