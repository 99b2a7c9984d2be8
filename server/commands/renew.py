"""The `ids-server renew` command."""

from server.commands._options import StateDirOption


def renew(state_dir: StateDirOption = None) -> None:
    """Renew every certificate. Each gateway gets its own the next time that it is online."""
    from common.text import format_count
    from server.commands._formatting import append_broker_notice
    from server.operations.enrollment import EnrollmentOperations

    with EnrollmentOperations.open_as_local_user(state_dir) as enrollment:
        gateway_count, is_broker_reloaded = enrollment.renew_certificates()
    message = f"Renewed the certificates of the broker, the SOC and {format_count(gateway_count, 'gateway')}."
    print(append_broker_notice(message, is_broker_reloaded))
