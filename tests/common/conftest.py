import pytest

from tests.support.capture_builders import MeteredCapture, build_pcap


@pytest.fixture(scope="session")
def metered(tmp_path_factory):
    """Meters the bytes of a file, or a list of timed Ethernet frames."""
    path = tmp_path_factory.mktemp("captures") / "capture"

    def run(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else build_pcap(content))
        return MeteredCapture(path, **options)

    return run
