"""What the detection pipeline requires of its caller."""

from collections.abc import Callable, Collection
from typing import Protocol

from common.events.incident import Incident
from common.packets.records import RecordArray


class IncidentListener(Protocol):
    def on_update(self, incident: Incident, attack_classes: Collection[str], observations: RecordArray) -> None:
        """`incident` has opened, grown or closed.

        `attack_classes` are those of its alerts, and `observations` are its recent flows, of which there may be none.
        """


class AlertSuppressor(Protocol):
    def is_suppressed(self, attack_class: str, get_observations: Callable[[], RecordArray]) -> bool:
        """Whether to ignore an alert about the flows that `get_observations` returns."""
