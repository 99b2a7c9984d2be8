"""Fed+ (Yu, Kundu, Wynter and Lim). FedProx and FedAvg are its special cases."""

import numpy as np

from common.federation.job_config import JobConfig
from common.federation.payloads import Vector


def compute_global_weight(job: JobConfig, distance: Vector) -> float | Vector:
    """Return Λ, the weight of the global model in the blend, for a personal model at `distance` from it."""
    rho = job.hyperparameters.rho
    match job.method:
        case "fedavg" | "fedprox":
            return 1.0
        case "fedavg+":
            return rho / (1 + rho)
        case "fedgeomed+":
            return rho / max(float(np.linalg.norm(distance)), rho)
        case "fedcomed+":
            return np.divide(rho, np.abs(distance).clip(rho), dtype=np.float32)


def blend_weights(job: JobConfig, global_weights: Vector, personal_weights: Vector) -> Vector:
    """Return z = Λ·w̃ + (1 − Λ)·w, for global weights w̃ and personal weights w."""
    distance = global_weights - personal_weights
    return personal_weights + compute_global_weight(job, distance) * distance


def compute_kappa(job: JobConfig) -> float:
    """Return κ, the weight of the local iterate in the proximal step. The blend z has weight 1 − κ."""
    return 1.0 if job.method == "fedavg" else 1 / (1 + job.hyperparameters.proximal_coefficient)
