"""Allow rules, which exempt authorized scanners and pollers from detection."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import ClassVar


@dataclass(frozen=True)
class AllowRule:
    """Flows that `source` initiates raise no alert. `target` and `port`, if given, restrict the rule."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    source: IPv4Network | IPv6Network
    target: IPv4Network | IPv6Network | None = None
    port: int | None = None

    def __post_init__(self) -> None:
        if self.port is not None and not 0 <= self.port < 1 << 16:
            raise ValueError("port must be from 0 to 65535")
