"""Conditions under which the SOC may be missing a gateway's incidents. Each message follows the gateway's name."""

from common.messaging.envelope import format_version_mismatch
from server.store.gateways import GatewayRecord

DUPLICATE_WARNING = "two gateways are running with its bundle; enroll one of them under another name"


def get_gateway_warnings(gateway: GatewayRecord) -> list[str]:
    if gateway.is_revoked:
        return []
    warnings = []
    if gateway.wire_version is not None:
        warnings.append(format_version_mismatch("it", gateway.wire_version, "the SOC"))
    if gateway.has_duplicate:
        warnings.append(DUPLICATE_WARNING)
    sensor_status = gateway.get_sensor_status()
    if sensor_status["link_up"] is False:
        warnings.append("the link of its capture interface is down")
    elif sensor_status["receiving_packets"] is False:
        warnings.append("its sensor sees no packets")
    return warnings
