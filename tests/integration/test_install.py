"""The wheel, built from the source archive and installed into an environment of its own."""

import re
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from common.runtime.process_group import ProcessGroup

ROOT = Path(__file__).parents[2]
PACKAGES = ("agent", "common", "server")
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory, build_command = tmp_path_factory.mktemp("dist"), [sys.executable, "-m", "hatchling", "build", "--target"]
    run_command(*build_command, "sdist", "--directory", directory, cwd=ROOT)
    with tarfile.open(directory / f"fedids-{VERSION}.tar.gz") as source:
        source.extractall(directory)
    run_command(*build_command, "wheel", "--directory", directory, cwd=directory / f"fedids-{VERSION}")
    return directory / f"fedids-{VERSION}-py3-none-any.whl"


@pytest.fixture(scope="module")
def bin_directory(wheel, tmp_path_factory):
    """The `bin` of a new environment, which shares this one's dependencies but not its editable install."""
    venv.create(directory := tmp_path_factory.mktemp("environment"), symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python"]
    run_command(*pip, "install", "--no-deps", "--no-index", "--no-compile", "--ignore-installed", wheel)
    (site_packages,) = directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return directory / "bin"


@pytest.fixture
def shadowing_directory(bin_directory, tmp_path, monkeypatch):
    """Unset HOME, and change to a directory in which another project has the same package names."""
    for package in PACKAGES:
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise SystemExit('another project was imported')")
    for variable in "PYTHONPATH", "HOME":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_wheel_contains_packages_data_and_examples(wheel):
    wheel_files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = (path for package in PACKAGES for path in (ROOT / package).rglob("*"))
    expected = {str(path.relative_to(ROOT)) for path in sources if path.is_file() and "__pycache__" not in path.parts}
    examples = [*ROOT.glob("systemd/*"), ROOT / "experiments/skewed.yaml"]
    assert {"common/model/default.model", "server/console/templates/base.html"} <= wheel_files
    assert wheel_files == expected | {f"fedids-{VERSION}.data/data/share/fedids/{path.name}" for path in examples}


@pytest.mark.parametrize("program", ["ids-agent", "ids-server"])
def test_wheel_installs_both_programs(bin_directory, shadowing_directory, program):
    assert run_command(bin_directory / program, "--version") == f"fedids {VERSION}\n"


def test_installed_soc_serves_default_model_and_console(bin_directory, shadowing_directory, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(bin_directory / "python"))  # the interpreter that ProcessGroup uses
    with ProcessGroup(shadowing_directory) as processes:
        processes.start_service("soc", "ids-server serve --state-dir soc --port 0 --metrics off")
        processes.wait_until(lambda: "serving model version 1" in processes.read_log("soc"), "the SOC")
        console_url = re.search(r"console is at (\S+)", processes.read_log("soc"))[1]
        opener = build_opener(ProxyHandler({}))
        page = opener.open(f"{console_url}/login", timeout=120).read().decode()
        assert "password" in page
        assert opener.open(console_url + re.search(r'"(/static/console\.css[^"]*)', page)[1], timeout=120).read()


def test_child_interpreters_do_not_import_from_working_directory():
    sources = "".join(path.read_text() for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    assert set(re.findall(r"sys\.executable(?:, \S+)?", sources)) == {'sys.executable, "-P",'}
