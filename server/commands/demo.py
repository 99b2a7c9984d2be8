"""The `ids-server demo` command."""

from typing import Annotated

import typer


def demo(
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Stop the fleet after the last step.")] = False,
) -> None:
    """Run a SOC and three gateways on this machine, and train the fleet on one gateway's labels."""
    import signal
    import sys

    from server.demo.runner import run_demo

    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # unwind the stack, which removes the temporary directory
        signal.signal(signal_number, lambda received_signal, _: sys.exit(128 + received_signal))
    run_demo(wait=not no_wait)
