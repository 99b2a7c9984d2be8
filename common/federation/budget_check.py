"""The check of a job against a gateway's privacy limit. Gateways enforce it; the SOC uses it to report why."""

from common.federation.job_config import JobConfig
from common.privacy.accounting import compute_mu_squared


def is_within_privacy_limit(job: JobConfig, epsilon: float, delta: float) -> bool:
    """Return whether all rounds of `job` keep a previously unused flow within (`epsilon`, `delta`)."""
    return job.row_mu_squared * job.rounds <= compute_mu_squared(epsilon, delta)
