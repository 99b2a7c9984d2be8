"""Runs the manual's commands, resolves its hyperlinks, and compares its reference tables with the code."""

import dataclasses
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
import typer
import yaml
from markdown_it import MarkdownIt
from pydantic import BaseModel

from agent.config import DEFAULT_CONFIG_PATH, GatewayConfig
from agent.store import status_file
from agent.store.flow_buffer import FlowBuffer
from common.config.loader import read_settings
from common.federation.job_config import JobConfig
from common.model.artifact import DEFAULT_MODEL_PATH, Model
from common.runtime.process_group import ProcessGroup
from server.operations.model_registry import publish_model
from server.store.soc import SocStore
from tests.support import labeled_data, scapy_captures
from tests.support.requirements import skip_unless

ROOT = Path(__file__).parents[2]
PAGES = {str(path.relative_to(ROOT)): path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
# These pages run in order on one fleet, which the first page starts.
RUNNING_FLEET_PAGES = (
    "docs/fleet.md",
    "docs/daily-use.md",
    "docs/labeling.md",
    "docs/console.md",
    "docs/integrations.md",
)
PROGRAM_PACKAGES = {"ids-agent": "agent", "ids-server": "server"}
SOURCE_PATH_PATTERN = r"(agent|benchmarks|common|experiments|lab|server|systemd|tests)/[\w./-]*"

# A line of a code block is run if it matches this and none of SKIPPED_PATTERNS.
RUNNABLE_PATTERN = r"(\w+=\$\()?ids-(agent|server) |echo |curl .*//127\.0\.0\.1:8470/|tcpdump .*\| ids-agent "
# With the reason for each. The commands, modules, targets and options of these lines are still checked.
SKIPPED_PATTERNS = {
    r"(apt-get|cp|ethtool|install|ln|rm|scp|ssh|systemctl|useradd) ": "changes the machine, or needs another",
    r"\S*(python[\d.]* -m venv|pip install|hatchling) ": "test_install.py builds and installs the wheel",
    r"make |pytest |python -m (benchmarks|experiments|lab|tests)\b": "takes minutes, and may need root or outside data",
    r"(argus|suricata) ": "another project's program",
    r"ids-server demo": "tests/server/demo runs it",
    r"ids-server simulate |.*cicids\.model": "needs CICIDS2017",
    r"ids-server serve .*--host": "would listen beyond loopback",
    r".*\[--": "a synopsis",
}


def iter_tokens(page):
    for block in MarkdownIt("commonmark").enable("table").parse(PAGES[page].read_text("utf-8")):
        yield from (block, *(block.children or ()))


def iter_command_lines(page):
    """Yield the commands in the page's code blocks, without `sudo`, `.venv/bin/` and comments."""
    for token in iter_tokens(page):
        if token.type == "code_block" or (token.type == "fence" and token.info in ("", "sh")):
            lines = token.content.replace("\\\n", " ").splitlines()
            if prompt_lines := [line[2:] for line in lines if line.startswith("$ ")]:
                lines = prompt_lines
            elif not re.match(r"[\w./-]+[ =]", lines[0]):  # a file's contents, or a command's output
                continue
            for line in filter(None, lines):
                yield re.sub(r"^(sudo )?(\.venv/bin/)?|\s+#.*", "", line)


def is_runnable(line):
    if any(re.match(pattern, line) for pattern in SKIPPED_PATTERNS):
        return False
    assert re.match(RUNNABLE_PATTERN, line), f"add `{line}` to RUNNABLE_PATTERN, or to SKIPPED_PATTERNS with the reason"
    return True


def get_command_options(program, name):
    module = importlib.import_module(f"{PROGRAM_PACKAGES[program]}.commands.{name}")
    (app := typer.Typer(add_completion=False)).command()(getattr(module, name))
    return {option for parameter in typer.main.get_command(app).params for option in parameter.opts if option[0] == "-"}


@pytest.mark.parametrize("page", PAGES)
def test_documented_commands_and_options_exist(page):
    for line in [
        *iter_command_lines(page),
        *(token.content for token in iter_tokens(page) if token.type == "code_inline"),
    ]:
        options = set(re.findall(r"(?<=[ \[])--?[a-z][\w-]*", line.rpartition("|")[2]))
        if match := re.search(r"(ids-agent|ids-server) ([a-z]+)", line):
            assert options <= get_command_options(*match.groups()) | {"--help"}, line
        elif match := re.search(r"python -m ((?:benchmarks|docs|experiments|lab|tests)[\w.]*)", line):
            path = ROOT / match[1].replace(".", "/")
            source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
            for option in options - {"-m"}:  # argparse names the option, and typer a parameter
                assert f'"{option}"' in source or f"{option[2:].replace('-', '_')}: " in source, line
        elif match := re.match(r"make ([\w-]+)", line):
            assert f"\n{match[1]}:" in (ROOT / "Makefile").read_text(), line
        elif line.startswith("pytest "):
            assert all((ROOT / path).exists() for path in line.split() if path.startswith("tests/")), line


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """A directory with generated fixtures for the files that the pages name."""
    directory = tmp_path_factory.mktemp("files")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scapy_captures, "START_SECONDS", int(time.time()) - 600)
        scan = scapy_captures.write_scan(directory / "capture.pcap")
        lookups = [(client, 5000 + index, "10.0.0.2", 53) for index in range(20) for client in ("10.0.0.5", "10.0.1.7")]
        wire = scapy_captures.write_datagrams(directory / "wire.pcap", lookups)
    wire.write_bytes(wire.read_bytes() + scan.read_bytes()[24:])  # without the pcap file header
    (directory / "wire.yaml").write_text("capture: wire.pcap\nmetrics: off\n")
    for name in "day.pcap.gz", "day.pcapng":  # the format is detected from the content
        shutil.copy(scan, directory / name)
    labeled_data.write_capture(directory / "captures/office.pcap")
    (directory / "captures/labels.csv").write_text("path,label\noffice.pcap,benign\n")
    (directory / "labels.csv").write_text("path,label\ncaptures/office.pcap,benign\n")
    (directory / "tables").mkdir()
    for name in "tables/monday.csv", "friday.csv", "held-out.csv.gz":
        labeled_data.write_csv(
            directory / name, labeled_data.build_table_rows(labeled_data.generate_sized_flows(0, BENIGN=100, DDoS=1000))
        )
    shutil.copy(DEFAULT_MODEL_PATH, directory / "site.model")
    return directory


class DocCommandRunner(ProcessGroup):
    """Runs a page's commands in a shell, unchanged except for the regular expressions in `substitutions`."""

    def __init__(self, directory):
        super().__init__(directory)
        self.gateway_directory, self.shell_assignments = directory / "fedids/agent", ""
        self.substitutions = {
            r"-i eth0( --filter '.*')?": "--config wire.yaml",  # capturing needs root
            r"tcpdump .*\|": "cat capture.pcap |",
            r"serve\b": "serve --port 0 --metrics off",
            r"127\.0\.0\.1:8470": lambda _: re.search(r"the console is at http://(\S+)", self.read_log("serve"))[1],
            r"\b[0-9a-f]{8}\b": lambda _: self.get_last_incident_prefix(),
            r"^curl": "curl --fail --noproxy '*'",
        }

    def run_page(self, page):
        for line in filter(is_runnable, iter_command_lines(page)):
            for pattern, replacement in self.substitutions.items():
                line = re.sub(pattern, replacement, line)
            if service := re.match(r"ids-\w+ (serve|start)\b", line):
                self.run_service(service[1], line)
            elif line.startswith("ids-server train"):
                self.run_training(line)
            elif assignment := re.fullmatch(r"(\w+)=\$\((.*)\)", line):
                self.shell_assignments += f"{assignment[1]}={shlex.quote(self.run_shell(assignment[2]).strip())}; "
            else:
                self.run_shell(line)

    def run_shell(self, line, allowed_error=None):
        command = ["bash", "-o", "pipefail", "-c", self.shell_assignments + line]
        result = subprocess.run(command, cwd=self.directory, input="", capture_output=True, text=True, timeout=300)
        assert result.returncode == 0 or (allowed_error and allowed_error in result.stderr), f"{line}\n{result.stderr}"
        return result.stdout

    def run_service(self, name, line):
        if name == "serve":
            self.start_service(name, line.removesuffix("&"))
            self.wait_until(
                lambda: all(message in self.read_log(name) for message in ("console is at", "connected")), line
            )
        elif (self.gateway_directory / "identity.json").exists():
            (self.gateway_directory / status_file.STATUS_FILENAME).unlink(missing_ok=True)  # an earlier run's
            self.start_service(name, line.removesuffix("&"))
            self.wait_until(
                lambda: (status := status_file.ServiceStatus.read(self.gateway_directory)) and status.captures_read,
                line,
            )
            with FlowBuffer(self.gateway_directory) as flow_buffer:  # another thread writes it
                self.wait_until(
                    lambda: flow_buffer.find_incidents_by_prefix(self.get_last_incident_prefix()),
                    "the incident to be stored",
                )
        else:  # with no SOC, it ends with the capture
            assert "portscan" in self.run_shell(line)

    def run_training(self, line):
        """Train for only two rounds. The noise is not seeded, so the model may fail validation."""
        with (self.directory / line.split()[2]).open("a") as job:
            job.write("rounds: 2\n")
        with SocStore(self.directory / "fedids/server") as soc:
            self.wait_until(lambda: any(gateway.is_online for gateway in soc.list_gateways()), "the gateway")
            self.run_shell(line, allowed_error="fails its check")
            default_model, version = Model.load(), soc.get_active_version()
            modified_model = dataclasses.replace(
                default_model, aggregate_detector=default_model.aggregate_detector | {"version": version}
            )
            publish_model(soc, modified_model, "a model to roll back", "test")

    def get_last_incident_prefix(self):
        return json.loads((self.gateway_directory / "eve.json").read_text().splitlines()[-1])["incident"]["id"][:8]


@pytest.fixture
def runner(example_files, tmp_path, monkeypatch):
    deployed = [DEFAULT_CONFIG_PATH, *Path("/var/lib").glob("fedids-*")]
    skip_unless(not any(path.exists() for path in deployed), "the commands would use the fedids that is deployed here")
    skip_unless(shutil.which("curl"), "needs curl")
    shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("FEDIDS_WEBHOOK", raising=False)
    with DocCommandRunner(tmp_path) as runner:
        yield runner


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in RUNNING_FLEET_PAGES and any(iter_command_lines(page))]
)
def test_page_commands_succeed(runner, page):
    runner.run_page(page)


def test_running_fleet_commands_succeed(runner):
    for page in RUNNING_FLEET_PAGES:
        runner.run_page(page)
    assert len(json.loads(runner.run_shell("ids-server status --json"))["jobs"]) >= 2


def get_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", PAGES[page].read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iter_links(page):
    """Yield the path, relative to ROOT, and the anchor of each link within the project."""
    for token in iter_tokens(page):
        if (link := token.attrs.get("href") or token.attrs.get("src")) and "://" not in link:
            file, _, anchor = link.partition("#")
            yield os.path.normpath(Path(page).parent / file) if file else page, anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for file, anchor in iter_links(page):
        assert (ROOT / file).exists(), file
        assert not anchor or anchor in get_anchors(file), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_referenced_source_paths_exist(page):
    for token in iter_tokens(page):
        if token.type == "code_inline" and re.fullmatch(SOURCE_PATH_PATTERN, token.content):
            assert (ROOT / token.content).exists(), token.content


def test_readme_links_to_every_page():
    assert PAGES.keys() - {file for file, _ in iter_links("README.md")} == {"README.md"}


def read_section(page, heading):
    return re.search(rf"(?ms)^## {heading}\n(.*?)(?=^## |\Z)", PAGES[page].read_text("utf-8"))[1]


def parse_table(text):
    """Map each code span in a table's first column to the cell in its second column."""
    cells = re.findall(r"(?m)^\| (`.*?) \|(.*?)\|", text)
    return {name: cell.strip() for names, cell in cells for name in re.findall(r"`([^` ]+)[^`]*`", names)}


def iter_settings(model, prefix=""):
    for name, field in model.model_fields.items():
        name = field.alias or name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from iter_settings(field.annotation, f"{name}.")
        else:
            yield prefix + name, field.default


def test_gateway_reference_lists_every_key_with_default():
    documented, actual = (
        parse_table(read_section("docs/configuration.md", "Gateway settings")),
        dict(iter_settings(GatewayConfig)),
    )
    assert documented.keys() == actual.keys()
    for key in actual.keys() - {"state_dir"}:
        if actual[key] in (None, ()):
            assert "`" not in documented[key], key
        else:
            assert type(actual[key])(yaml.safe_load(documented[key].strip("`"))) == actual[key], key


def test_soc_reference_lists_every_option():
    assert parse_table(read_section("docs/configuration.md", "SOC options")).keys() == get_command_options(
        "ids-server", "serve"
    )


def test_job_reference_lists_every_key():
    documented = parse_table(read_section("docs/federation.md", "The job file"))
    assert {key.removeprefix("tuning.") for key, _ in iter_settings(JobConfig)} <= documented.keys()


@pytest.mark.parametrize(
    ("page", "model"),
    [("docs/configuration.md", GatewayConfig), ("docs/detection.md", GatewayConfig), ("docs/federation.md", JobConfig)],
)
def test_example_settings_are_valid(tmp_path, page, model):
    example = next(token.content for token in iter_tokens(page) if token.info == "yaml")
    (tmp_path / "shown.yaml").write_text(example)
    assert read_settings(tmp_path / "shown.yaml", model).model_fields_set >= yaml.safe_load(example).keys()


def test_licenses_and_changelog_match_release():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {re.match(r"[\w-]+", requirement)[0] for requirement in project["dependencies"]}
    assert parse_table(read_section("docs/licenses.md", "Dependencies")).keys() == required
    assert read_section("CHANGELOG.md", re.escape(project["version"]))
