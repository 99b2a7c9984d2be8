"""The MQTT topic tree. A gateway publishes only under `from/NAME`, and subscribes only to `fleet` and `to/NAME`.

    fedids/fleet/CHANNEL        the SOC to every gateway; retained
    fedids/to/NAME/CHANNEL      the SOC to one gateway
    fedids/from/NAME/CHANNEL    one gateway to the SOC

Mosquitto ACL patterns with %u (the username) can therefore enforce each route.
"""

import re
from enum import StrEnum
from typing import NamedTuple

SOC_NAME = "soc"  # the SOC's username at the broker; reserved
MEMBER_NAME_PATTERN = r"[a-z0-9][a-z0-9._-]{0,62}"
ALL_TOPICS_FILTER = "fedids/#"
_TOPIC_PATTERN = re.compile(rf"fedids/(?:fleet|(to|from)/({MEMBER_NAME_PATTERN}))/([a-z]{{1,32}})")


class Route(StrEnum):
    BROADCAST = "fleet"
    DOWNLINK = "to"
    UPLINK = "from"


class Topic(NamedTuple):
    route: Route
    gateway: str  # empty for a broadcast
    channel: str

    def __str__(self) -> str:
        return "/".join(filter(None, ("fedids", *self)))

    @property
    def sender(self) -> str:
        return self.gateway if self.route is Route.UPLINK else SOC_NAME


def parse_topic(topic: str) -> Topic | None:
    """Return None if `topic` is outside the tree, or uses the SOC's name as a gateway name."""
    match = _TOPIC_PATTERN.fullmatch(topic)
    if not match or match[2] == SOC_NAME:
        return None
    return Topic(Route(match[1] or "fleet"), match[2] or "", match[3])


def get_subscription_filters(name: str) -> list[str]:
    return ["fedids/from/+/+"] if name == SOC_NAME else ["fedids/fleet/+", f"fedids/to/{name}/+"]
