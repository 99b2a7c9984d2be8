"""The Prometheus metrics endpoint of a service."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server

from common.errors import ConfigError

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Collector:
    collect: Callable[[], Iterable[Metric]]


def build_gauge(name: str, description: str, values: float | Mapping[str, float], label: str = "") -> Metric:
    """Build `fedids_NAME` from one value, or from a mapping with a value for each value of `label`."""
    return _add_samples(Metric(f"fedids_{name}", description, "gauge"), "", values, label)


def build_counter(name: str, description: str, values: float | Mapping[str, float], label: str = "") -> Metric:
    """Build `fedids_NAME_total`. The parameters are those of `build_gauge`."""
    return _add_samples(Metric(f"fedids_{name}", description, "counter"), "_total", values, label)


def _add_samples(metric: Metric, suffix: str, values: float | Mapping[str, float], label: str) -> Metric:
    for label_value, value in values.items() if isinstance(values, Mapping) else [("", values)]:
        metric.add_sample(metric.name + suffix, {label: label_value} if label else {}, value)
    return metric


def parse_listen_address(address: str) -> tuple[str, int] | None:
    """Parse HOST:PORT, or a port on loopback, as (host, port). Return None for `off`."""
    if address.strip().lower() == "off":
        return None
    match = re.fullmatch(r"(?:\[?((?:[\w:-]{1,63}\.)*[\w:-]{1,63}?)\]?:)?([0-9]{1,5})", address.strip(), re.ASCII)
    if not match or int(match[2]) > 65535:
        raise ConfigError(f"metrics must be a port, HOST:PORT or off, not {address!r}")
    return match[1] or "127.0.0.1", int(match[2])


def serve_metrics(address: str, collect: Callable[[], Iterable[Metric]]) -> None:
    """Serve the result of `collect`, which is called on another thread, until the process exits.

    A failure to bind `address` is logged and is not fatal.
    """
    if not (listen_address := parse_listen_address(address)):
        return
    host, port = listen_address
    registry = CollectorRegistry()
    registry.register(_Collector(collect))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        log.warning("cannot serve metrics on %s: %s; set `metrics` to another port", address, error.strerror)
    else:
        log.info("metrics are on port %d of %s", server.server_port, host)
