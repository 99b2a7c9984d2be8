"""Applies the verdicts that arrive from the SOC."""

import logging
from collections.abc import Callable

from agent.config import GatewayConfig
from agent.labeling.service import LabelingService, NoMatchingFlowsError, UnknownIncidentError
from agent.store.flow_buffer import FlowBuffer
from common.class_labels import BENIGN, parse_class_name, sanitize_label
from common.errors import FedidsError, format_error
from common.messaging.messages import VerdictMessage, VerdictStatus

log = logging.getLogger(__name__)


class VerdictHandler:
    """Runs on the fleet client's thread. Its only output is the stores, from which a dismissal reaches the detector."""

    def __init__(self, config: GatewayConfig, write_pending: Callable[[FlowBuffer], None]) -> None:
        """`write_pending` brings the flow buffer up to date, so that a verdict covers the latest flows and counts."""
        self._config = config
        self._write_pending = write_pending

    def handle_verdict(self, verdict: VerdictMessage) -> VerdictStatus:
        actor = f"{sanitize_label(verdict.actor)} at the SOC"
        try:
            with LabelingService(self._config, actor, is_from_soc=True) as labeling_service:
                if verdict.action == "undo":
                    _undo_soc_verdicts(labeling_service, verdict.incident)
                else:
                    self._write_pending(labeling_service.flow_buffer)
                    labeling_service.label_incident(verdict.incident, _parse_label(verdict))
        except UnknownIncidentError:
            return "unknown incident"
        except NoMatchingFlowsError:
            return "flows gone"
        except (FedidsError, OSError) as error:
            log.error("cannot apply a verdict from the SOC: %s", format_error(error))
            return "failed"
        log.info("incident %s: %s by %s", verdict.incident, verdict.action, actor)
        return "applied"


def _parse_label(verdict: VerdictMessage) -> str | None:
    """Return None for a confirmation, which keeps the incident's own class."""
    if verdict.action == "rename":
        return parse_class_name(verdict.label or "")
    return BENIGN if verdict.action == "dismiss" else None


def _undo_soc_verdicts(labeling_service: LabelingService, incident_id: str) -> None:
    """The gateway administrator's verdicts on the incident stay active."""
    verdicts = labeling_service.flow_store.verdict_log.list_active_verdicts([incident_id])
    labeling_service.undo_verdicts([verdict for verdict in verdicts if verdict.is_from_soc])
