"""The configuration of a federated job, as written in YAML. docs/federation.md documents each key."""

import math
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from common.class_labels import BUILTIN_ATTACK_CLASSES, FEDERATED_SUFFIX, parse_class_name
from common.config.loader import Settings, map_external_names
from common.errors import FedidsError
from common.federation.hyperparameters import compute_default_hyperparameters
from common.model.artifact import MIN_FLAGGED_FLOWS_KEY, Model
from common.privacy.accounting import compute_epsilon, compute_mu_squared
from common.privacy.clipping import CLIPPING_NORM_RANGE

FederationMethod = Literal["fedavg", "fedprox", "fedavg+", "fedgeomed+", "fedcomed+"]
ServerOptimizerName = Literal["plain", "momentum", "adam", "adam-printed", "denoised-adam"]

_PositiveFloat = Annotated[float, Field(gt=0, le=1e6)]
_NonNegativeFloat = Annotated[float, Field(ge=0, le=1e6)]
_Fraction = Annotated[float, Field(gt=0, le=1)]
_ClippingNorm = Annotated[float, Field(ge=CLIPPING_NORM_RANGE[0], le=CLIPPING_NORM_RANGE[1])]


def _validate_class_name(label: str) -> str:
    try:
        return parse_class_name(label)
    except FedidsError as error:
        raise ValueError(str(error)) from None


_ClassName = Annotated[str, Field(max_length=64), AfterValidator(_validate_class_name)]


def _parse_epsilon(raw_value: object) -> float | str:
    if str(raw_value).strip().lower() == "none" and raw_value is not None:  # an empty value must not disable privacy
        return "none"
    with suppress(ValueError):
        if 0.001 <= (epsilon := float(str(raw_value))) <= 100:
            return epsilon
    raise ValueError("must be a number from 0.001 to 100, or `none` for no privacy")


class JobPrivacyConfig(Settings):
    epsilon: Annotated[float | Literal["none"], BeforeValidator(_parse_epsilon)] = 1.0
    delta: Annotated[float, Field(ge=1e-15, le=0.01)] = 1e-5
    unit: Literal["flow", "gateway"] = "flow"
    clipping: Literal["fixed", "adaptive"] = "fixed"


class ClientSamplingConfig(Settings):
    model_config = map_external_names(strategy="by", fraction="share")

    strategy: Literal["sampling", "balance"] = "sampling"
    fraction: _Fraction = 1.0


class Hyperparameters(Settings):
    """The `tuning` section. Omitted keys take the values of `compute_default_hyperparameters`."""

    model_config = map_external_names(
        whitening_ridge="ridge",
        bias_scale="bias",
        max_grad_norm="row_clip",
        max_update_norm="update_clip",
        batch_size="batch",
        client_learning_rate="local_rate",
        proximal_coefficient="pull",
        max_update_norm_ratio="cap",
        server_learning_rate="server_rate",
        existing_class_lr_scale="old_pace",
        optimizer_noise_std="printed_noise",
        rehearsal_weight="rehearsal",
        recall_tolerance="tolerance",
        public_learning_rate="public_rate",
        averaging_exponent="averaging",
    )

    layers: Literal["head", "dense"]
    whitening_ridge: _PositiveFloat | None  # relative to the mean variance; None disables whitening
    bias_scale: Annotated[float, Field(ge=0.01, le=1e6)]  # the constant appended to the whitened inputs
    max_grad_norm: _ClippingNorm
    max_update_norm: _ClippingNorm
    clip_quantile: _Fraction
    epochs: Annotated[int, Field(ge=1, le=100)]
    batch_size: Annotated[int, Field(ge=16)] | None  # None: full batch
    client_learning_rate: _PositiveFloat
    proximal_coefficient: _NonNegativeFloat  # α·η of Fed+
    rho: _PositiveFloat
    max_update_norm_ratio: _PositiveFloat | None  # see `clip_to_median_norm`; None disables all screening
    server_learning_rate: _PositiveFloat
    existing_class_lr_scale: _Fraction  # scales steps that move existing classes relative to each other
    momentum: Annotated[float, Field(ge=0, lt=1)]
    optimizer_noise_std: _NonNegativeFloat  # λn·C·σ of `adam-printed`
    rehearsal_weight: _NonNegativeFloat
    recall_tolerance: _Fraction  # the drop in a class's recall on public rows at which rehearsal upweights it
    benign_weight: _PositiveFloat  # in rehearsal, where each attack class has weight 1
    public_steps: Annotated[int, Field(ge=0, le=100)]
    public_learning_rate: _NonNegativeFloat
    # Round t has weight t**averaging_exponent in the result. None: the result is the last round's weights.
    averaging_exponent: Annotated[float, Field(ge=0, le=50)] | None


class BaseJobConfig(Settings):
    """The fields from which the default hyperparameters are computed."""

    # JobConfig inherits this mapping, and defines `hyperparameters`.
    model_config = map_external_names(
        server_optimizer="server_rule",
        round_timeout_seconds="round_seconds",
        hyperparameters="tuning",
    )

    add_classes: Annotated[tuple[_ClassName, ...], Field(max_length=32)] = ()
    rounds: Annotated[int, Field(ge=1, le=1000)] = 20
    privacy: JobPrivacyConfig = JobPrivacyConfig()
    method: FederationMethod = "fedavg+"
    server_optimizer: ServerOptimizerName = "denoised-adam"
    selection: ClientSamplingConfig = ClientSamplingConfig()
    quorum: _Fraction = 0.5  # of the selected gateways, for a round to close at its deadline
    round_timeout_seconds: _PositiveFloat = 300


class JobConfig(BaseJobConfig):
    hyperparameters: Hyperparameters = Field(default=None, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _apply_default_hyperparameters(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, dict):
            return raw_value
        # Python callers pass the field name. With `by_name=False` it is then rejected as an unknown key.
        section = "hyperparameters" if "hyperparameters" in raw_value and "tuning" not in raw_value else "tuning"
        if not isinstance(overrides := raw_value.get(section) or {}, dict):
            return raw_value
        try:
            job = BaseJobConfig.model_validate({key: value for key, value in raw_value.items() if key != section})
        except ValueError:
            return raw_value  # field validation reports the error, under the key that the caller used
        epsilon = math.inf if job.privacy.epsilon == "none" else job.privacy.epsilon
        defaults = compute_default_hyperparameters(epsilon, job.rounds, job.server_optimizer, bool(job.add_classes))
        return {**raw_value, section: defaults | overrides}

    @model_validator(mode="after")
    def _validate_selection(self) -> Self:
        if self.selection.strategy == "balance" and self.privacy.unit == "gateway":
            raise ValueError(
                "selection by balance needs privacy.unit: flow, because it reveals a gateway's class distribution"
            )
        return self

    @property
    def round_mu_squared(self) -> float:
        """The μ² that one round costs the job's privacy unit. It is infinite without privacy."""
        if self.privacy.epsilon == "none":
            return math.inf
        # The margin keeps the rounded sum of all rounds within the budget.
        return compute_mu_squared(self.privacy.epsilon, self.privacy.delta) / self.rounds * (1 - 1e-9)

    @property
    def row_mu_squared(self) -> float:
        """The μ² that one round costs each row that it may use.

        Under the `gateway` unit, one row can negate the clipped update. That is twice the sensitivity of replacing the
        update by zero, and so four times the μ².
        """
        return self.round_mu_squared * (4 if self.privacy.unit == "gateway" else 1)

    @property
    def initial_clipping_norm(self) -> float:
        if self.privacy.unit == "gateway":
            return self.hyperparameters.max_update_norm
        return self.hyperparameters.max_grad_norm

    def compute_epsilon_after(self, round_count: int) -> float:
        """Return the ε spent by a row that takes part in `round_count` rounds."""
        return compute_epsilon(self.row_mu_squared * round_count, self.privacy.delta)

    def get_output_classes(self, model: Model) -> tuple[str, ...]:
        """Return the classes of the job's result: those of `model`, then the added ones.

        If an added class exists already, and its output cannot raise an incident alone, it gets a second output, named
        with `FEDERATED_SUFFIX`.
        """
        thresholded_classes = {*BUILTIN_ATTACK_CLASSES, *model.aggregate_detector.get(MIN_FLAGGED_FLOWS_KEY, ())} & {
            *model.classes
        }
        added_classes = (name + FEDERATED_SUFFIX * (name in thresholded_classes) for name in self.add_classes)
        return tuple(dict.fromkeys((*model.classes, *added_classes)))

    def get_averaging_weight(self, round_number: int, total_weight: float) -> tuple[float, float]:
        """Return a round's fraction of a running average that has `total_weight` so far, and the new total weight."""
        if self.hyperparameters.averaging_exponent is None:
            return 1.0, 1.0
        round_weight = (round_number / self.rounds) ** self.hyperparameters.averaging_exponent
        return round_weight / (total_weight + round_weight), total_weight + round_weight
