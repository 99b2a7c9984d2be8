"""Runs nfstream or PyPI's cicflowmeter in an interpreter that has them. Arguments: TOOL CAPTURE OUTPUT."""

import sys


def run_nfstream(capture_path: str, output_path: str) -> None:
    from nfstream import NFStreamer

    NFStreamer(capture_path, statistical_analysis=True, n_dissections=0, n_meters=1).to_csv(output_path)


def run_cicflowmeter(capture_path: str, output_path: str) -> None:
    """Use the library API, because the CLI of version 0.5.0 passes its arguments in the wrong order."""
    from cicflowmeter.flow_session import FlowSession
    from scapy.all import PcapReader

    session = FlowSession(output_mode="csv", output=output_path)
    for packet in PcapReader(capture_path):
        session.process(packet)
    session.flush_flows()


if __name__ == "__main__":
    {"nfstream": run_nfstream, "cicflowmeter": run_cicflowmeter}[sys.argv[1]](*sys.argv[2:])
