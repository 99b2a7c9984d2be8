import time

import pytest

from common.errors import FedidsError
from common.messaging.messages import Heartbeat
from server.auth.principal import get_local_principal
from server.operations.status import GatewayStatus, StatusOperations, get_soc_status
from server.store.cursors import CursorKey
from server.store.gateways import GatewayRecord
from server.store.incidents import INCIDENTS_DB_FILE
from tests.support.incident_factory import make_incident_report


@pytest.mark.parametrize(
    ("remaining_days", "expected_warnings"),
    [(61, []), (59, ["its certificate expires in 59 days"]), (-1, ["its certificate has expired"])],
)
def test_gateway_status_warns_of_certificate_expiry(remaining_days, expected_warnings):
    now = time.time()
    expires_at = int(now) + remaining_days * 86_400
    heartbeat = Heartbeat(sequence=1, version=1, epsilon=1, delta=1e-5, certificate_expires=expires_at)
    record = GatewayRecord("a", False, now, heartbeat, None)
    assert GatewayStatus.from_record(record, active_version=1).warnings == expected_warnings


def test_status_counts_backlog_of_sinks_with_cursor(stores):
    for index in range(3):
        stores.incidents.add_report("a", make_incident_report(index))
    stores.incidents.set_cursor(CursorKey.WEBHOOK, 1)
    status = StatusOperations(stores, get_local_principal()).get_status()
    assert (status.untriaged_count, status.sink_backlogs) == (3, {CursorKey.WEBHOOK: 2})


def test_status_report_does_not_open_incident_store(stores):
    assert get_soc_status(stores.state_directory)["gateways"] == []
    assert not (stores.state_directory / INCIDENTS_DB_FILE).exists()


def test_status_report_creates_nothing_in_directory_without_soc(tmp_path):
    with pytest.raises(FedidsError, match="no SOC here"):
        get_soc_status(tmp_path)
    assert list(tmp_path.iterdir()) == []
