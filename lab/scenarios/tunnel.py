"""An attack class that the default model is never trained on, for evaluating federated learning of new classes."""

import struct

from lab import clients, services
from lab.scenario import CaptureSpec, family
from lab.testbed import Testbed


@family("tunnel", 8)
async def dns_tunnel(testbed: Testbed) -> CaptureSpec:
    """A device exfiltrates random data in the names of its DNS queries."""
    rng = testbed.rng
    testbed.build_network()
    await services.start_dns_server(testbed)
    rate, size, workers = rng.log_uniform_int(8, 30), rng.randint(50, 105), 4
    testbed.duration_seconds = 60

    async def exfiltrate_data() -> None:
        async for _ in clients.generate_ticks(testbed, workers / rate, jitter=0.5, stagger=True):
            data = rng.randbytes(size - rng.randrange(8)).hex()
            labels = *(data[offset : offset + 60] for offset in range(0, len(data), 60)), "t", "test"
            name = b"".join(bytes([len(label)]) + label.encode() for label in labels)
            question = struct.pack("!HHH6x", rng.getrandbits(16), 0x0100, 1) + name + struct.pack("!xHH", 1, 1)
            with clients.create_udp_socket(testbed, testbed.clients[0]) as udp_socket:
                await clients.query_udp(udp_socket, question, testbed.server, 53)

    await testbed.capture_traffic(*(exfiltrate_data() for _ in range(workers)))
    return testbed.build_spec(
        f"a DNS tunnel, {rate} queries a second of up to {size} bytes each", requests=200, replies=200
    )
