from ipaddress import IPv6Network
from typing import Literal

import pytest
from pydantic import Field

from common.config.loader import Settings, read_settings
from common.errors import ConfigError


class PrivacyConfig(Settings):
    epsilon: float = Field(1.0, gt=0)


class AllowRule(Settings):
    source: str


class ExampleConfig(Settings):
    interface: str = "eth0"
    port: int = 0
    train: bool = True
    unit: Literal["flow", "gateway"] = "flow"
    network: IPv6Network | None = None
    privacy: PrivacyConfig = PrivacyConfig()
    allow: tuple[AllowRule, ...] = ()


def load_example(tmp_path, content):
    (tmp_path / "a.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_settings(tmp_path / "a.yaml", ExampleConfig)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_settings_accepts_common_encodings(tmp_path, encoding):
    assert load_example(tmp_path, "# ε\r\nprivacy:\r\n  epsilon: 1e-1\r\n".encode(encoding)).privacy.epsilon == 0.1


def test_scalar_type_comes_from_model_not_yaml(tmp_path):
    config = load_example(tmp_path, "interface: no\nport: 022\ntrain: No\nunit: Gateway\nnetwork: 2001:0:0:0:0:0:0:1")
    assert config == ExampleConfig(interface="no", port=22, train=False, unit="gateway", network="2001::1")


def test_empty_file_gives_defaults(tmp_path):
    assert load_example(tmp_path, "# nothing yet\n") == ExampleConfig()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("interfce: lo", ": interfce is not a setting; did you mean interface?"),
        ("epsilon: 2", ": epsilon is not a setting; did you mean privacy.epsilon?"),
        ("privacy.epsilon: 2", ": write privacy.epsilon as `epsilon:`, indented on a line below `privacy:`"),
        ("port: 1\n---\ntrain: no", ", line 2: --- is allowed only at the start of the file"),
        ("colour: red", ": colour is not a setting"),
        ("privacy: {epsilon: 0}", ": privacy.epsilon must be greater than 0"),
        ("privacy: {epsilon: .inf}", ": privacy.epsilon must be a finite number"),
        ("privacy: {epsilon: yes}", ": privacy.epsilon must be a number, not 'yes'"),
        ("port: 1,000", ": port must be an integer, not '1,000'"),
        ("train: perhaps", ": train must be true or false"),
        ("privacy:\n\tepsilon: 1", ", line 2: indent with spaces, not tabs"),
        ("allow: &a [*a]", ": with its aliases expanded, the file is over 1 MB"),
        pytest.param(
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            ": with its aliases expanded, the file is over 1 MB",
            id="exponential aliases",
        ),
        ("privacy: 3", ": privacy must hold lines of the form `key: value`"),
        ("allow: [{sorce: x}]", ": allow[0].sorce is not a setting; did you mean allow.source?"),
        ("allow: [{}]", ": allow[0].source is missing"),
        ("allow: x", ": allow must be a list"),
        ("just words", ": the file must hold lines of the form `key: value`"),
        ("interface: a\ninterface: b", ", line 2: interface is a duplicate key"),
        (b"\xd4\xc3\xb2\xa1\x02\x00", ": not a YAML file"),
        pytest.param("[" * 600, ": not a YAML file", id="nested"),
        pytest.param(" " * (2 << 20), ": over 1 MB, the size limit of a settings file", id="large"),
    ],
)
def test_validation_error_names_invalid_key(tmp_path, content, message):
    with pytest.raises(ConfigError) as exception_info:
        load_example(tmp_path, content)
    assert str(exception_info.value) == f"{tmp_path / 'a.yaml'}{message}"
