"""Correlates the alerts of all detectors into incidents. One attack raises many alerts, and is one incident.

An alert is assigned to the first of these:

1. the open incident that, according to the detector, already contains most of the alert's traffic;
2. the open incident with the same attack class and the same host, which the class's `correlation_key` selects;
3. a new incident.

An incident closes when it has had no alert for its idle timeout. All times are the flow meter's monotonic time.
"""

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from common.class_labels import get_output_label
from common.detection.incidents.statistics import MAX_OPEN_INCIDENTS
from common.detection.interfaces import AlertSuppressor, IncidentListener
from common.detection.observations import OBSERVATION
from common.detection.windows import LONG_WINDOW_US, WINDOW_US
from common.events.alert import Activity, ActivityTracker, Alert, LiveActivity
from common.events.attack_classes import ATTACK_CLASSES, CorrelationKey, get_attack_class
from common.events.incident import MAX_LISTED_ADDRESSES, Incident, IncidentState
from common.packets.addresses import IpAddress
from common.packets.records import SECOND_US, RecordArray

INCIDENT_IDLE_TIMEOUT_US = 2 * WINDOW_US  # the default; a slow attack's is longer
# The interval at which an ongoing attack's flows are attributed and checked for suppression again, and at which the
# listener is notified of growing incidents.
INCIDENT_UPDATE_INTERVAL_US = 5 * SECOND_US

_IDLE_FLOW_INTERVALS = 8  # a slow attack's idle timeout, in mean intervals between its flows
_MIN_EVICTION_IDLE_US = WINDOW_US // 4
_MAX_CONFIDENCE = 0.99

_IncidentKey = tuple[str, IpAddress | None]  # an attack class and a host


@dataclass
class _OpenIncident:
    serial: int
    key: _IncidentKey
    model_id: str
    id: str = ""  # empty until the first alert has been recorded
    confidence: float = 0.0
    last_alert_time: int = 0
    close_time: int = 0
    class_votes: Counter[str] = field(default_factory=Counter)  # the number of alerts of each attack class
    activity: Activity | None = None  # the union of the alerts' `Activity` records
    trackers: list[ActivityTracker] = field(default_factory=list)
    has_unreported_activity: bool = False
    reported_packet_count: int = 0  # the value of `tracked_packet_count` at the listener's last update

    @property
    def attack_class(self) -> str:
        return self.class_votes.most_common(1)[0][0]

    @property
    def tracked_packet_count(self) -> int:
        return sum(tracker.packet_count for tracker in self.trackers)

    def add_activity(self, alert: Alert) -> bool:
        """Add the traffic of `alert`. Return False if the detector withdraws the alert."""
        if isinstance(alert.activity, LiveActivity):
            tracker = alert.activity.attach_to_incident(self)
            if tracker is not None and tracker not in self.trackers:
                self.trackers.append(tracker)
            return tracker is not None
        activity = replace(
            alert.activity,
            sources=_prepend_address(alert.source, alert.activity.sources),
            targets=_prepend_address(alert.target, alert.activity.targets),
        )
        self.activity = self.activity.merge(activity) if self.activity else activity
        self.has_unreported_activity = True
        return True

    def record_alert(self, alert: Alert) -> None:
        """Update the confidence, the class votes and the close time."""
        class_name = get_output_label(alert.attack_class)
        attack_class = ATTACK_CLASSES.get(class_name)
        timeout_us = (attack_class and attack_class.idle_timeout_us) or INCIDENT_IDLE_TIMEOUT_US
        for tracker in self.trackers:
            timeout_us = max(timeout_us, min(_IDLE_FLOW_INTERVALS * tracker.mean_flow_interval_us, LONG_WINDOW_US))
        self.last_alert_time, self.close_time = alert.clock, alert.clock + timeout_us
        self.confidence = max(self.confidence, alert.confidence)
        self.class_votes[class_name] += 1

    def summarize_activity(self) -> Activity:
        activities = [self.activity] if self.activity else []
        activities += [tracker.summarize_activity(self.attack_class) for tracker in self.trackers]
        return functools.reduce(Activity.merge, activities)

    def get_observations(self) -> RecordArray:
        batches = [tracker.get_observations() for tracker in self.trackers] or [np.empty(0, OBSERVATION)]
        return batches[0] if len(batches) == 1 else np.concatenate(batches, dtype=OBSERVATION)


def _prepend_address(address: IpAddress | None, addresses: tuple[str, ...]) -> tuple[str, ...]:
    if address is not None:
        addresses = (str(address), *addresses)
    return tuple(dict.fromkeys(addresses))[:MAX_LISTED_ADDRESSES]


def _build_incident_key(alert: Alert) -> _IncidentKey:
    """Use the host that the class's `correlation_key` selects, or the other one if that is unknown."""
    if get_attack_class(alert.attack_class).correlation_key is CorrelationKey.SOURCE:
        return alert.attack_class, alert.source or alert.target
    return alert.attack_class, alert.target or alert.source


class IncidentCorrelator:
    """Holds the open incidents. Methods that return a list return the incidents that opened or closed."""

    def __init__(
        self,
        model_id: str,
        seed: int,
        listener: IncidentListener | None = None,
        suppressor: AlertSuppressor | None = None,
    ) -> None:
        """New incidents record `model_id`, and `seed` keys their ids."""
        self.model_id = model_id
        self._seed = seed
        self._listener = listener
        self._suppressor = suppressor
        self._open_incidents: dict[int, _OpenIncident] = {}  # by serial, oldest first
        self._last_serial = 0
        self._min_close_time = math.inf  # a lower bound, which saves scanning the open incidents for each alert
        self._next_notification_time = 0

    def handle_alert(self, alert: Alert) -> list[Incident]:
        """Assign `alert` to an incident, unless it is suppressed. Alerts must arrive in clock order."""
        transitions = self.close_idle_incidents(alert.clock - 1)
        activity = alert.activity
        incident = self._open_incidents.get(activity.incident_serial) if isinstance(activity, LiveActivity) else None
        if isinstance(activity, LiveActivity) and activity.is_renewal:
            if incident is None:
                return transitions
        elif self._is_suppressed(alert):
            return transitions

        if incident is None:
            key = _build_incident_key(alert)
            incident = self._find_incident(key) or self._find_overflow_incident(alert)
            if incident is None:
                transitions += self._evict_if_full()
                incident = self._open_incident(key)

        if incident.add_activity(alert):
            incident.record_alert(alert)
            self._min_close_time = min(self._min_close_time, incident.close_time)
            if not incident.id:
                activity = incident.summarize_activity()
                incident.id = self._compute_incident_id(incident, activity.first_seen)
                transitions.append(self._report_incident(incident, "open", activity))
        return transitions

    def close_idle_incidents(self, clock: int) -> list[Incident]:
        """Close the incidents whose `close_time` is at most `clock`, earliest first."""
        if clock < self._min_close_time:
            return []
        idle = [incident for incident in self._open_incidents.values() if incident.close_time <= clock]
        closed = [self._close_incident(incident) for incident in sorted(idle, key=lambda each: each.close_time)]
        self._min_close_time = min((each.close_time for each in self._open_incidents.values()), default=math.inf)
        return closed

    def close_incidents(self, incident_ids: Collection[str]) -> list[Incident]:
        return [self._close_incident(each) for each in list(self._open_incidents.values()) if each.id in incident_ids]

    def notify_listener(self, clock: int) -> None:
        """Send the listener each open incident that has grown, at most once every INCIDENT_UPDATE_INTERVAL_US."""
        if self._listener and clock >= self._next_notification_time:
            self._next_notification_time = clock + INCIDENT_UPDATE_INTERVAL_US
            for incident in self._open_incidents.values():
                if incident.has_unreported_activity or incident.tracked_packet_count > incident.reported_packet_count:
                    self._report_incident(incident, "open", incident.summarize_activity())

    def _is_suppressed(self, alert: Alert) -> bool:
        if self._suppressor is None:
            return False
        attack_class = get_output_label(alert.attack_class)
        if isinstance(alert.activity, LiveActivity):
            return self._suppressor.is_suppressed(attack_class, alert.activity.get_observations)
        return self._suppressor.is_suppressed(attack_class, lambda: np.empty(0, OBSERVATION))

    def _find_incident(self, key: _IncidentKey) -> _OpenIncident | None:
        return next((incident for incident in self._open_incidents.values() if incident.key == key), None)

    def _find_overflow_incident(self, alert: Alert) -> _OpenIncident | None:
        """At MAX_OPEN_INCIDENTS, with none idle enough to evict, return the newest incident of the alert's class."""
        if len(self._open_incidents) < MAX_OPEN_INCIDENTS:
            return None
        if alert.clock - self._get_least_recently_alerted().last_alert_time >= _MIN_EVICTION_IDLE_US:
            return None
        return next(
            (each for each in reversed(self._open_incidents.values()) if each.key[0] == alert.attack_class), None
        )

    def _evict_if_full(self) -> list[Incident]:
        if len(self._open_incidents) < MAX_OPEN_INCIDENTS:
            return []
        return [self._close_incident(self._get_least_recently_alerted())]

    def _get_least_recently_alerted(self) -> _OpenIncident:
        return min(self._open_incidents.values(), key=lambda incident: incident.last_alert_time)

    def _open_incident(self, key: _IncidentKey) -> _OpenIncident:
        # Detectors index fixed-size arrays by the serial modulo MAX_OPEN_INCIDENTS.
        used_slots = {serial % MAX_OPEN_INCIDENTS for serial in self._open_incidents}
        self._last_serial += 1
        while self._last_serial % MAX_OPEN_INCIDENTS in used_slots:
            self._last_serial += 1
        incident = self._open_incidents[self._last_serial] = _OpenIncident(self._last_serial, key, self.model_id)
        return incident

    def _compute_incident_id(self, incident: _OpenIncident, first_seen: int) -> str:
        """Ids leave the gateway. Without the secret seed, the address in the key could be found by brute force."""
        return hashlib.sha256(repr((self._seed, incident.key, first_seen, incident.serial)).encode()).hexdigest()[:16]

    def _close_incident(self, incident: _OpenIncident) -> Incident:
        record = self._report_incident(incident, "closed", incident.summarize_activity())
        del self._open_incidents[incident.serial]
        while incident.trackers:  # emptying the list breaks a reference cycle that would keep the detector's tables
            incident.trackers.pop().close()
        return record

    def _report_incident(self, incident: _OpenIncident, state: IncidentState, activity: Activity) -> Incident:
        """Build the incident's record, and send it to the listener."""
        record = Incident(
            id=incident.id,
            state=state,
            kind=incident.attack_class,
            sources=activity.sources,
            targets=activity.targets,
            first_seen=activity.first_seen,
            last_seen=activity.last_seen,
            flows=activity.flow_count,
            packets=activity.packet_count,
            confidence=round(min(incident.confidence, _MAX_CONFIDENCE), 2),
            evidence=activity.evidence,
            model=incident.model_id,
            example=activity.example,
        )
        if self._listener:
            incident.has_unreported_activity, incident.reported_packet_count = False, incident.tracked_packet_count
            self._listener.on_update(record, incident.class_votes, incident.get_observations())
        return record
