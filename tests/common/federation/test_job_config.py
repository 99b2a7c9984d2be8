import pytest

from common.config.loader import read_settings
from common.errors import ConfigError, FedidsError
from common.federation.job_config import JobConfig


def read_job(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    return read_settings(tmp_path / "job.yaml", JobConfig)


def test_default_job_is_private_fedplus_with_denoised_adam(tmp_path):
    job = read_job(tmp_path, "")
    assert (job.privacy.epsilon, job.privacy.delta, job.privacy.unit) == (1, 1e-5, "flow")
    assert (job.method, job.server_optimizer) == ("fedavg+", "denoised-adam")


def test_job_round_trips_through_json(tmp_path):
    job = read_job(tmp_path, "add_classes: [Data Theft]\nprivacy: {epsilon: 0.3, delta: 1e-6}\ntuning: {epochs: 2}")
    assert (job.add_classes, job.privacy.delta, job.hyperparameters.epochs) == (("data_theft",), 1e-6, 2)
    assert JobConfig.model_validate_json(job.model_dump_json()) == job


def test_smaller_epsilon_gets_smaller_learning_rate():
    rates = [
        JobConfig(privacy={"epsilon": epsilon}).hyperparameters.server_learning_rate for epsilon in (0.01, 0.1, 0.3, 1)
    ]
    assert rates == sorted(set(rates))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("privacy: {epsilon: 0}", "privacy.epsilon: must be a number"),
        ("privacy: {epsilon: }", "privacy.epsilon: must be a number"),
        ("privacy: {epsilon: off}", "privacy.epsilon: must be a number"),
        ("privacy: {epsilon: .nan}", "privacy.epsilon: must be a number"),
        ("epsilon: 1", "did you mean privacy.epsilon"),
        ("tuning: {rowclip: 1}", "did you mean tuning.row_clip"),
        ("tuning: 3", "tuning must hold lines"),
        ("method: fedsgd", "method must be 'fedavg'"),
        ("add_classes: ['']", "cannot be the name of a class"),
        ("{selection: {by: balance}, privacy: {unit: gateway}}", "needs privacy.unit: flow"),
    ],
)
def test_validation_error_names_invalid_key(tmp_path, text, message):
    with pytest.raises(FedidsError, match=message):
        read_job(tmp_path, text)


def test_added_classes_are_not_normalized_as_dataset_labels(tmp_path):
    job = read_job(tmp_path, "add_classes: [mssql, LDAP, normal, Port Scan, Web Attack]")
    assert job.add_classes == ("mssql", "ldap", "normal", "portscan", "webattack")


@pytest.mark.parametrize("text", ["server_optimizer: x", "hyperparameters: {}\ntuning: {}", "hyperparameters: {}"])
def test_python_field_name_is_reported_as_unknown_setting(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"{text.partition(':')[0]} is not a setting"):
        read_settings(tmp_path / "job.yaml", JobConfig)
