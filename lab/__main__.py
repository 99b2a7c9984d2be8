"""The `python -m lab` command: selects scenarios and records them."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

import typer

from lab.recorder import is_live, record_scenarios
from lab.scenarios import SCENARIOS


def main(
    output_dir: Annotated[Path, typer.Argument(file_okay=False, help="Directory for the captures and manifest.csv.")],
    only: Annotated[list[str] | None, typer.Option(help="A label, family or scenario. Repeat for more.")] = None,
    seed: Annotated[int, typer.Option(help="Random seed for the parameters of every scenario.")] = 0,
    jobs: Annotated[int, typer.Option(min=1, help="Concurrent scenarios. Lower it if floods miss their rate.")] = 20,
) -> None:
    """Record labeled captures in network namespaces that have no external route."""
    selected = {} if only else SCENARIOS
    for selector in only or []:
        matches = {
            name: scenario
            for name, scenario in SCENARIOS.items()
            if selector in (scenario.label, scenario.family, name)
        }
        if not matches:
            raise typer.BadParameter(
                f"unknown label, family or scenario {selector}: see docs/lab.md", param_hint="--only"
            )
        selected |= matches
    if os.geteuid() and any(map(is_live, selected.values())):
        raise SystemExit("Creating network namespaces requires root.")
    # Synthetic scenarios run first, while no live one needs the CPU. Interleaving families balances the load.
    scenarios = sorted(selected.values(), key=lambda scenario: (is_live(scenario), scenario.number))
    if failed := asyncio.run(record_scenarios(scenarios, output_dir, seed, jobs)):
        raise SystemExit(f"{len(failed)} of {len(scenarios)} scenarios failed: {' '.join(failed)}")
    print(f"Recorded {len(scenarios)} in {output_dir}")


if __name__ == "__main__":
    typer.run(main)
