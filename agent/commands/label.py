"""The options of `ids-agent label`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from agent.commands._options import ConfigFileOption, StateDirOption
from common.cli.app import JsonOption


def _build_incident_option(name: str, help_text: str) -> Any:
    return typer.Option(name, metavar="ID", help=help_text, rich_help_panel="Give a verdict on an incident")


def _build_filter_option(name: str, metavar: str, help_text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help_text, rich_help_panel="Filter recent or imported flows")


def label(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Captures, flow tables, label files or directories to import.", show_default=False),
    ] = None,
    confirm: Annotated[str | None, _build_incident_option("--confirm", "Its class is correct.")] = None,
    dismiss: Annotated[
        str | None, _build_incident_option("--dismiss", "It is a false positive. Repeats are suppressed.")
    ] = None,
    rename: Annotated[
        str | None, _build_incident_option("--rename", "It is an attack of the class given with --as.")
    ] = None,
    class_name: Annotated[
        str | None, typer.Option("--as", metavar="CLASS", help="benign, or a name of your own.")
    ] = None,
    host: Annotated[
        list[str] | None, _build_filter_option("--host", "ADDRESS", "A host or a network, at either endpoint.")
    ] = None,
    peer: Annotated[list[str] | None, _build_filter_option("--peer", "ADDRESS", "The other endpoint.")] = None,
    port: Annotated[list[str] | None, _build_filter_option("--port", "PORT", "At either endpoint.")] = None,
    since: Annotated[
        str | None, _build_filter_option("--since", "TIME", "14:05, yesterday 9am, 2025-01-31 14:05 or 2h.")
    ] = None,
    until: Annotated[str | None, _build_filter_option("--until", "TIME", "Now, at the latest.")] = None,
    undo: Annotated[str | None, typer.Option(metavar="NUMBER", help="Undo that verdict, or `last`.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Let --as benign replace attack labels.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Show the preview and change nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Skip the confirmation prompt.")] = False,
    show_all: Annotated[bool, typer.Option("--all", help="List earlier incidents and verdicts too.")] = False,
    config: ConfigFileOption = None,
    state_dir: StateDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Triage incidents and label flows for private training. Flows and class names never leave this gateway.

    With no arguments, it lists the incidents and the verdicts on them.

    \b
    ids-agent label --confirm 3f9c21ab
    ids-agent label --dismiss 3f9c21ab
    ids-agent label --rename 3f9c21ab --as worm
    ids-agent label --as exfiltration --host 10.0.0.5 --port 443 --since 2h
    ids-agent label --as benign --since yesterday --until yesterday
    ids-agent label --as worm --host 10.0.0.5 outbreak.pcap
    ids-agent label labeled-flows.csv
    ids-agent label --undo last
    """
    from agent.config import load_config
    from agent.labeling.cli import LabelRequest, parse_flow_filter, run_label_command

    flow_filter = parse_flow_filter(host or [], peer or [], port or [], since, until)
    request = LabelRequest(files or [], confirm, dismiss, rename, undo, class_name, flow_filter, overwrite)
    run_label_command(request, load_config(config, state_dir=state_dir), yes, dry_run, show_all, as_json)
