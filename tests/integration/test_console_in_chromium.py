"""An analyst's workflow in Chromium, with a SOC and two gateways as real processes."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from common.runtime.process_group import ProcessGroup
from tests.support.http_client import HttpClient
from tests.support.requirements import skip_unless
from tests.support.scapy_captures import write_datagrams, write_scan

expect.set_options(timeout=180_000)


@pytest.fixture
def page():
    chromium = shutil.which("chromium")
    skip_unless(chromium, "needs chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, browser_errors = browser.new_page(), []
        page.set_default_timeout(180_000)
        page.on("pageerror", lambda error: browser_errors.append(error))
        page.on(
            "console", lambda message: "Content Security Policy" in message.text and browser_errors.append(message.text)
        )
        yield page
        assert browser_errors == []


def scrape_metrics(fleet, name):
    port = re.search(r"metrics are on port (\d+) of 127.0.0.1", fleet.read_log(name))[1]
    families = text_string_to_metric_families(HttpClient(f"http://127.0.0.1:{port}").get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_console_supports_triage_training_and_rollback(tmp_path, page):
    def navigate_to(name):
        page.get_by_role("navigation").get_by_role("link", name=name).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(name)

    def read_status(name):
        return json.loads((tmp_path / name / "health.json").read_text())

    def read_logged_transitions():
        complete_lines = (tmp_path / "soc/eve.json").read_text().split("\n")[:-1]
        return [(line["host"], line["incident"]["state"]) for line in map(json.loads, complete_lines)]

    with ProcessGroup(tmp_path) as fleet:
        fleet.start_service("soc", "ids-server serve --state-dir soc --port 0 --metrics 0")
        fleet.wait_until(
            lambda: "connected" in fleet.read_log("soc") and "log in as" in fleet.read_log("soc"), "the SOC"
        )
        page.goto(re.search(r"the console is at (\S+)", fleet.read_log("soc"))[1])
        user, password_path = re.search(r"log in as (\w+), with the password in (\S+)", fleet.read_log("soc")).groups()
        password = (tmp_path / password_path).read_text().strip()
        page.get_by_label("User").fill(user)
        page.get_by_label("Password").fill(password)
        page.keyboard.press("Enter")
        expect(page.get_by_text(re.compile("Enroll? your first gateway"))).to_be_visible()

        write_scan(tmp_path / "apron.pcap", scanner="10.0.0.5")
        write_datagrams(tmp_path / "cargo.pcap", [("10.0.1.1", 5000 + index, "10.0.1.2", 53) for index in range(20)])
        for name in ("apron", "cargo"):
            (tmp_path / f"{name}.yaml").write_text(f"capture: {name}.pcap\nstate_dir: {name}\nshare: plain\nmetrics: 0")
            fleet.run_command(f"ids-server enroll {name} --state-dir soc")
            fleet.run_command(f"ids-agent enroll {name}.bundle --config {name}.yaml")
            fleet.start_service(name, f"ids-agent start --config {name}.yaml")
        expect(page.get_by_role("heading", level=1)).to_have_text("1 incident awaits a verdict")  # with no reload
        fleet.wait_until(lambda: (tmp_path / "apron/health.json").exists(), "the gateway's status")
        fleet.wait_until(lambda: read_status("apron")["captures_read"], "the flows to be buffered")

        page.keyboard.press("2")
        page.wait_for_url("**/incidents")
        page.keyboard.press("/")
        page.keyboard.type("10.0.0.5\n")
        page.wait_for_url("**/incidents?q=10.0.0.5*")
        page.keyboard.press("j")
        page.keyboard.press("d")
        expect(page.get_by_role("row", name="portscan")).to_contain_text("Dismissed")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("portscan on apron")
        page.get_by_role("button", name="Confirm").click()
        latest_verdict = page.locator(".history li").first
        expect(latest_verdict).to_contain_text(re.compile(r"Confirmed by admin\s+.* applied on the gateway"))
        assert list(json.loads(fleet.run_command("ids-agent status --config apron.yaml --json"))["labels"]) == [
            "portscan"
        ]

        navigate_to("Gateways")
        expect(page.get_by_role("row", name="cargo")).to_contain_text("Version 1")
        navigate_to("Jobs")
        page.get_by_label("Rounds").fill("3")
        page.get_by_label("Budget").fill("0.001")  # keeps updates so small that no noise sample fails validation
        page.get_by_role("button", name="Start the job").click()
        expect(page.locator(".notice")).to_contain_text("Released model version 2")
        expect(page.get_by_role("img", name="Privacy spent")).to_be_visible()
        navigate_to("Gateways")
        expect(page.get_by_role("row", name="cargo")).to_contain_text("Version 2")
        fleet.wait_until(lambda: read_status("cargo")["model_version"] == 2, "the detector to swap")

        navigate_to("Models")
        page.get_by_role("button", name="Roll back", exact=True).click()
        page.get_by_role("button", name="Roll back the fleet").click()
        expect(page.get_by_role("row", name="Rollback to version 1")).to_contain_text("admin")
        fleet.wait_until(lambda: read_status("cargo")["model_version"] == 3, "the rollback")

        soc_metrics, agent_metrics = scrape_metrics(fleet, "soc"), scrape_metrics(fleet, "apron")
        assert (soc_metrics["fedids_soc_incidents",], soc_metrics["fedids_soc_gateway_online", "cargo"]) == (1, 1)
        assert (agent_metrics["fedids_agent_packets_total",], agent_metrics["fedids_agent_incidents_total",]) == (
            1000,
            1,
        )
        fleet.wait_until(lambda: len(read_logged_transitions()) >= 2, "the fleet's log")
        assert read_logged_transitions() == [("apron", "open"), ("apron", "closed")]
        assert password not in fleet.read_log("soc")

    expect(page.get_by_text("this page is out of date")).to_be_visible()
