"""The text output of the commands, formatted from the same dictionaries that `--json` prints."""

from typing import Any

from common.privacy.formatting import format_epsilon

_BROKER_NOT_RELOADED_NOTICE = (
    "No running Mosquitto was found: a broker reads the new files when it is started or reloaded."
)


def append_broker_notice(message: str, is_broker_reloaded: bool) -> str:
    return message if is_broker_reloaded else f"{message} {_BROKER_NOT_RELOADED_NOTICE}"


def format_soc_status(report: dict[str, Any]) -> list[tuple[str, str]]:
    model = report["model"]
    lines = [
        ("SOC", f"{'running' if report['running'] else 'not running'}, in {report['state_dir']}"),
        ("Broker", report["broker"] + (", with mutual TLS" if report["certificate_expires"] else ", embedded")),
        ("Model", f"version {model['version']} ({model['id']}): {', '.join(model['classes'])}" if model else "none"),
    ]
    gateway_lines = [_format_gateway(gateway) for gateway in report["gateways"]]
    lines += [("Gateways", line) for line in gateway_lines or ["none; add one with `ids-server enroll NAME`"]]
    lines += [("Jobs", _format_job(job)) for job in report["jobs"]]
    rejections = ", ".join(f"{count:,} {reason}" for reason, count in report["refused"].items())
    lines.append(("Rejected", rejections or "no messages"))
    return lines + [("Warning", warning) for warning in report["warnings"]]


def _format_job(job: dict[str, Any]) -> str:
    epsilon = format_epsilon(job["epsilon"], 2)
    line = f"{job['job']}: {job['state']}, {job['rounds_closed']} of {job['rounds']} rounds, ε = {epsilon}"
    return f"{line}; {job['outcome']}" if job["outcome"] else line


def _format_gateway(gateway: dict[str, Any]) -> str:
    if gateway["revoked"] or not gateway["last_seen"]:
        return f"{gateway['name']}: {'revoked' if gateway['revoked'] else 'never seen'}"
    state = "online" if gateway["online"] else f"offline since {gateway['last_seen']}"
    budget = f"ε = {float(format_epsilon(gateway['epsilon_spent'])):g} of {gateway['epsilon_limit']:g} spent at most"
    details = (
        state,
        f"model version {gateway['model_version']}",
        *_format_sensor(gateway),
        f"{gateway['drops']:,} packets dropped",
        budget if gateway["trains"] else "does not train",
    )
    return f"{gateway['name']}: {', '.join(details)}"


def _format_sensor(gateway: dict[str, Any]) -> list[str]:
    details = [] if gateway["link_up"] is None else ["link up" if gateway["link_up"] else "link down"]
    if gateway["receiving_packets"] is False:
        details.append("sees no packets")
    elif gateway["packet_rate"] is not None:
        details.append(f"{gateway['packet_rate']:,.1f} packets/s")
    elif gateway["receiving_packets"]:
        details.append("sees packets")
    return details


def format_model_version(version: dict[str, Any]) -> list[str]:
    origin = f"job {version['job']}" if version["job"] else "supplied"
    origin = f"restores version {version['restores']}" if version["restores"] else origin
    recalls = {
        name: f"{counts['after'] / counts['rows']:.1%}" for name, counts in version["gate"].items() if counts["rows"]
    }
    return [
        f"{version['id']}, {version['released']}, {origin}, by {version['by']}",
        "accuracy on public rows: " + ", ".join(f"{name} {recalls.get(name, '(none)')}" for name in version["classes"]),
    ]
