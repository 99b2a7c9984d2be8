"""Benchmark training, scoring and import on a table the size of the full CICIDS2017 dataset.

    python -m benchmarks.tables SAMPLE.csv.gz

The table is built in a temporary directory from a sample of CICIDS2017, with the full dataset's benign fraction.
Each row's duration is randomly perturbed, so that repeated rows are distinct.
"""

import argparse
import gzip
import random
import tempfile
from pathlib import Path

from agent.config import StoreConfig
from benchmarks.processes import IDS_AGENT, Command, measure_command

BENIGN_FRACTION = 0.8


def write_table(sample_path: Path, table_path: Path, row_count: int) -> None:
    with gzip.open(sample_path) as file:
        header, *lines = file.read().splitlines()
    benign = [line.split(b",", 2) for line in lines if line.endswith(b"BENIGN")]
    attacks = [line.split(b",", 2) for line in lines if not line.endswith(b"BENIGN")]
    rng = random.Random(0)
    with table_path.open("wb") as file:
        file.write(header + b"\r\n")
        for _ in range(row_count):
            port, duration, other_cells = rng.choice(benign if rng.random() < BENIGN_FRACTION else attacks)
            file.write(b"%s,%d,%s\r\n" % (port, int(duration) * rng.uniform(1, 1.1), other_cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sample", type=Path)
    parser.add_argument("--rows", type=int, default=2_830_000)
    options = parser.parse_args()
    ids_server = IDS_AGENT.with_name("ids-server")
    with tempfile.TemporaryDirectory() as directory:
        table, model = Path(directory, "table.csv"), Path(directory, "table.model")
        write_table(options.sample, table, options.rows)
        commands: dict[str, Command] = {
            "`pretrain`": [ids_server, "pretrain", table, "-o", model],
            "`evaluate`": [ids_server, "evaluate", model, table],
            "`flows --model`, to CSV": [IDS_AGENT, "flows", table, "--model", model, "-o", "out.csv"],
            "`flows --model`, to Parquet": [IDS_AGENT, "flows", table, "--model", model, "-o", "out.parquet"],
        }
        if options.rows <= StoreConfig().max_flows:
            label_command: Command = [IDS_AGENT, "label", "--yes", "--state-dir", Path(directory, "state")]
            commands |= {"`label TABLE`": [*label_command, table], "`label --undo`": [*label_command, "--undo", "last"]}
        print(f"{options.rows:,} rows, {table.stat().st_size / 1e6:,.0f} MB\n")
        print("| step | CPU seconds | peak MB |\n| --- | --- | --- |")
        for name, command in commands.items():
            measurement = measure_command(command)
            print(f"| {name} | {measurement.cpu_seconds:.1f} | {measurement.peak_memory_mb:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
