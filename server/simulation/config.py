"""The configuration of an experiment: how rows are partitioned, and the jobs to compare on them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from common.config.loader import Settings, map_external_names
from common.config.validation_errors import format_validation_error
from common.errors import ConfigError
from common.federation.job_config import JobConfig

_RowCount = Annotated[int, Field(ge=0, le=10**9)]


class LabelConfig(Settings):
    """The partitioning of the rows that have one raw label or one class."""

    model_config = map_external_names(
        class_name="class",
        client_row_counts="nodes",
        public_row_count="public",
        no_response_fraction="unanswered",
    )

    class_name: str | None = None  # by default, the normalized label
    client_row_counts: Annotated[tuple[_RowCount, ...], Field(max_length=10_000)] = ()  # before downscaling
    jobs: tuple[int, ...] = (1,)  # the jobs before which clients receive that many new rows
    public_row_count: _RowCount = 0
    weight: Annotated[float, Field(ge=0)] = 0  # in validation and test scores
    # The fraction of `weight` that goes to flows without a response.
    no_response_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None


class ByzantineConfig(Settings):
    """Clients that multiply every model delta by `factor`."""

    model_config = map_external_names(client_indices="nodes")

    client_indices: tuple[Annotated[int, Field(ge=0)], ...]
    factor: Annotated[float, Field(allow_inf_nan=True)]


class ArmConfig(Settings):
    """One of the variants that an experiment compares."""

    model_config = map_external_names(byzantine="hostile")

    training: Literal["federated", "isolated", "centralised"] = "federated"
    job: dict[str, Any] = Field(default_factory=dict)  # overrides the experiment's `job`
    byzantine: ByzantineConfig | None = None


class PretrainingConfig(Settings):
    """Pretraining of the student on the public rows. It is skipped if they have only one class."""

    model_config = map_external_names(timing_augmentation_count="retimed")

    steps: Annotated[int, Field(ge=1, le=10**6)] = 300
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.05
    timing_augmentation_count: Annotated[int, Field(ge=0, le=10)] = 0  # augmented copies of each row


def _merge_recursively(base: Any, override: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: _merge_recursively(base.get(key), value) for key, value in override.items()}


class ExperimentConfig(Settings):
    model_config = map_external_names(downscale_factor="divide_by")

    network: Literal["student", "mlp"] = "student"
    columns: Literal["portable", "all"] = "portable"
    seeds: Annotated[int, Field(ge=1, le=1000)] = 1
    downscale_factor: Annotated[float, Field(ge=1)] = 1
    pretraining: PretrainingConfig = PretrainingConfig()
    labels: dict[str, LabelConfig]
    job: dict[str, Any] = Field(default_factory=dict)
    arms: dict[str, ArmConfig] = Field({"default": ArmConfig()}, min_length=1)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if len({len(label.client_row_counts) for label in self.labels.values()} - {0}) != 1:
            raise ValueError("some labels must have `nodes`, and all of those the same number of them")
        if not any(label.weight for label in self.labels.values()):
            raise ValueError("no label has a `weight`, so there is nothing to score")
        if any(not 1 <= job <= 100 for label in self.labels.values() for job in label.jobs) or not self.job_count:
            raise ValueError("jobs are numbered from 1 to 100")
        if self.network == "mlp" and self.job_count > 1:
            raise ValueError("only the student can run several jobs")
        for name, arm in self.arms.items():
            if arm.byzantine and max(arm.byzantine.client_indices, default=0) >= self.client_count:
                raise ValueError(f"arms.{name}.hostile: nodes are numbered from 0 to {self.client_count - 1}")
            if arm.training != "federated" and self.job_count > 1:
                raise ValueError(f"arms.{name}: only a federated arm can run several jobs")
        return self

    def build_job_config(self, arm: str, added_classes: tuple[str, ...], overrides: dict[str, Any]) -> JobConfig:
        """Return the job of `arm` that adds `added_classes`. `overrides` take precedence over the file's values."""
        try:
            values = _merge_recursively(_merge_recursively(self.job, self.arms[arm].job), overrides) | {
                "add_classes": added_classes
            }
            job = JobConfig.model_validate(values, by_name=False)
        except ValidationError as error:
            raise ConfigError(f"the job of arm {arm}: {format_validation_error(error, JobConfig)}") from None
        if self.network == "mlp" and job.hyperparameters.layers != "dense":
            raise ConfigError(f"the job of arm {arm}: an MLP is not pre-trained, so it needs tuning.layers: dense")
        return job

    @property
    def client_count(self) -> int:
        return max(len(label.client_row_counts) for label in self.labels.values())

    @property
    def job_count(self) -> int:
        return max((job for label in self.labels.values() for job in label.jobs), default=0)
