"""Import rules that import-linter does not check. Its contracts in pyproject.toml cover the layers."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]
INSTALLED_PACKAGES = {"agent", "common", "server"}


def find_imported_packages(*directories):
    """Return the top-level name of every import under `directories`, including those within functions."""
    modules = set()
    for path in (path for directory in directories for path in (ROOT / directory).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module or "")
    assert modules
    return {module.partition(".")[0] for module in modules}


def test_installed_packages_import_no_development_package():
    assert not find_imported_packages(*INSTALLED_PACKAGES) & {"benchmarks", "experiments", "lab", "tests"}


def test_importing_replay_and_gateway_service_does_not_load_torch():
    code = "import sys, agent.offline.replay, agent.service; print(*{'onnxruntime', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "onnxruntime\n"


def test_declared_dependencies_match_imports():
    third_party_packages = find_imported_packages(*INSTALLED_PACKAGES) - INSTALLED_PACKAGES - sys.stdlib_module_names
    distributions = packages_distributions()
    imported = {distributions[package][0].lower().replace("_", "-") for package in third_party_packages}
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    assert declared == imported | {"python-multipart"}  # Starlette parses the console's forms with it
