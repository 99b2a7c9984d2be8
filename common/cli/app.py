"""The entry point of both programs: command discovery, and conversion of errors to a one-line message."""

import atexit
import gc
import importlib
import os
import pkgutil
import sys
from types import ModuleType
from typing import Annotated

import typer

from common.errors import FedidsError, format_error

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"fedids {version('fedids')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Typer reads the options that precede the command from this signature."""


def run_cli(program_name: str, description: str, commands: ModuleType) -> None:
    """Run a program in which each public module of the package `commands` defines the command of the same name.

    Every module is imported at start-up, so each must import heavy libraries inside its function.
    """
    # OpenBLAS starts a spinning thread for each core when numpy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing numba allocates several 100,000 objects. Garbage collection passes over them would slow every command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help=description)(_declare_global_options)
    for module_info in pkgutil.iter_modules(commands.__path__):
        if module_info.name.startswith("_"):
            continue
        module = importlib.import_module(f"{commands.__name__}.{module_info.name}")
        app.command()(getattr(module, module_info.name))
    try:
        app(prog_name=program_name)
    except (FedidsError, OSError) as error:
        sys.exit(f"{program_name}: {format_error(error)}")
