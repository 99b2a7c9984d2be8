"""The `ids-server` program."""

from common.cli.app import run_cli
from server import commands


def main() -> None:
    run_cli("ids-server", "The fedids SOC: trains models and runs the federation.", commands)


if __name__ == "__main__":
    main()
