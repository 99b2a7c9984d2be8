"""Loading and validation of the gateway's settings."""

import pytest

from agent.config import load_config
from common.errors import FedidsError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("interface: lo\ncapture: a.pcap", "interface and capture are both set"),
        ("allow: [{source: nobody}]", r"allow\[0\]\.source must be an address or a network"),
        ("allow: [{source: 10.0.0.5/24}]", r"allow\[0\]\.source must be one address, or a network without host bits"),
        ("flow_log: ~no-such-user/flows.csv", "~no-such-user is not a home directory"),
        ("allow: [{source: 10.0.0.1, prot: 80}]", r"allow\[0\]\.prot is not a setting; did you mean allow\.port"),
        ("allow: [10.0.0.1]", r"allow\[0\] must hold lines"),
        ("privacy: {epsilon: none}", "privacy.epsilon must be a number, not 'none'"),
    ],
)
def test_validation_error_names_invalid_setting(tmp_path, settings, message):
    (tmp_path / "a.yaml").write_text(settings)
    with pytest.raises(FedidsError, match=message):
        load_config(tmp_path / "a.yaml")


def test_paths_are_relative_to_config_file_and_options_override_it(tmp_path):
    (tmp_path / "a.yaml").write_text("capture: a.pcap\nallow:\nprivacy:\n")
    assert load_config(tmp_path / "a.yaml", interface=None).capture == tmp_path / "a.pcap"
    config = load_config(tmp_path / "a.yaml", interface="lo")
    assert (config.interface, config.capture, config.privacy.epsilon) == ("lo", None, 1)


def test_default_config_applies_unless_state_directory_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr("agent.config.DEFAULT_CONFIG_PATH", tmp_path / "agent.yaml")
    (tmp_path / "agent.yaml").write_text("train: false")
    assert not load_config(None, state_dir=None).training_enabled
    assert load_config(None, state_dir=tmp_path).training_enabled
