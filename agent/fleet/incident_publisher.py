"""Sends the outbox to the SOC, one batch at a time. A batch stays pending on disk until the SOC acknowledges it."""

import logging
import math
import secrets
from collections.abc import Callable

from pydantic import ValidationError

from agent.fleet.redaction import build_incident_report
from agent.store.outbox import Outbox
from common.events.incident_report import AddressMode
from common.messaging.messages import MAX_INCIDENT_BATCH_SIZE, IncidentBatch, IncidentBatchAck
from common.messaging.mqtt_client import RESEND_INTERVAL_SECONDS, MqttClient

log = logging.getLogger(__name__)


class IncidentPublisher:
    def __init__(
        self,
        outbox: Outbox,
        mqtt_client: MqttClient,
        address_mode: AddressMode,
        hmac_key: bytes,
        clock: Callable[[], float],
    ) -> None:
        self._outbox = outbox
        self._mqtt_client = mqtt_client
        self._address_mode = address_mode
        self._hmac_key = hmac_key
        self._clock = clock
        self._unacked_batch: IncidentBatch | None = None
        self._last_sequence = 0  # in the journal, of that batch's last transition
        self._next_send_at = -math.inf
        self._has_new_transitions = False

    def notify_pending(self) -> None:
        """Signal that the outbox has grown. Any thread may call this."""
        self._has_new_transitions = True

    def schedule_resend(self) -> None:
        self._next_send_at = -math.inf

    def publish_pending(self) -> None:
        """Resend the unacknowledged batch if that is due. Without such a batch, send the next one."""
        now = self._clock()
        if now < self._next_send_at and (self._unacked_batch or not self._has_new_transitions):
            return
        self._has_new_transitions, self._next_send_at = False, now + RESEND_INTERVAL_SECONDS
        self._unacked_batch = self._unacked_batch or self._build_next_batch()
        if self._unacked_batch:
            self._mqtt_client.send(self._unacked_batch)
        else:
            self._next_send_at = math.inf

    def handle_ack(self, ack: IncidentBatchAck) -> None:
        if self._unacked_batch and ack.batch == self._unacked_batch.batch:
            self._outbox.mark_acknowledged(self._last_sequence)
            self._unacked_batch, self._next_send_at = None, -math.inf

    def _build_next_batch(self) -> IncidentBatch | None:
        if not (pending := self._outbox.get_oldest_pending(MAX_INCIDENT_BATCH_SIZE)):
            return None
        self._last_sequence, _ = pending[-1]
        reports = []
        for _, incident in pending:
            try:
                reports.append(build_incident_report(incident, self._address_mode, self._hmac_key))
            except ValidationError as error:  # skipped, because it would block the outbox permanently
                log.error("cannot report incident %s to the SOC: %s", incident["id"], error.errors()[0]["msg"])
        return IncidentBatch(batch=secrets.randbits(63), summaries=tuple(reports))
