"""The `ids-agent` program."""

from agent import commands
from common.cli.app import run_cli


def main() -> None:
    run_cli("ids-agent", "The fedids gateway: meters traffic, detects attacks and trains privately.", commands)


if __name__ == "__main__":
    main()
