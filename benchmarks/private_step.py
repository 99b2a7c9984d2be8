"""Time one DP-SGD step in fedids and in Opacus, with the same student, trainable layers and rows.

    python -m benchmarks.private_step

The fedids step is the gateway's call, from raw rows to a serialized update, with noise from the operating system. It
caches the frozen layers' output while the rows are unchanged, so it is timed with the same rows and with new ones.
Opacus has the same frozen layers, and is timed in both of its modes. Each result is the minimum CPU time of 8 runs.
"""

import time
import warnings
from collections.abc import Callable
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

from common.federation.job_config import JobConfig
from common.federation.payloads import TrainInstruction
from common.learning.adapter import Adapter
from common.learning.client_update import train_serialized_round
from common.learning.onnx_export import load_network
from common.model.artifact import Model

Step = Callable[[], object]


def make_fedids_step(
    model: Model, job: JobConfig, rows: NDArray[np.float32], labels: NDArray[np.int64], same_rows: bool
) -> Step:
    instruction = TrainInstruction(
        1, np.zeros(Adapter.from_model(model, job).parameter_count, np.float32), job.initial_clipping_norm
    ).to_bytes()
    row_batches = cycle([rows] if same_rows else [rows + 1, rows + 2])
    return lambda: train_serialized_round(model, job, instruction, next(row_batches), labels, None)


def make_opacus_step(
    model: Model, job: JobConfig, rows: NDArray[np.float32], labels: NDArray[np.int64], mode: str
) -> Step:
    student = load_network(model).train().requires_grad_(False)
    student.head.requires_grad_(True)
    student.dense.requires_grad_(job.hyperparameters.layers == "dense")
    inputs, targets = torch.tensor(rows), torch.tensor(labels)
    network, optimizer, *rest = PrivacyEngine().make_private(
        module=student,
        optimizer=torch.optim.SGD([weight for weight in student.parameters() if weight.requires_grad], lr=1e-3),
        criterion=torch.nn.CrossEntropyLoss(),
        data_loader=DataLoader(TensorDataset(inputs, targets), batch_size=len(rows)),
        noise_multiplier=job.round_mu_squared**-0.5,
        max_grad_norm=job.initial_clipping_norm,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    loss = rest[0] if mode == "ghost" else torch.nn.CrossEntropyLoss()

    def step() -> None:
        optimizer.zero_grad()
        loss(network(inputs), targets).backward()
        optimizer.step()

    return step


def measure_milliseconds(step: Step) -> float:
    times = []
    for _ in range(8):
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
    return 1000 * min(times)


def main() -> None:
    warnings.simplefilter("ignore")  # Opacus warns that its noise is not secure
    torch.set_num_threads(1)
    model = Model.load()
    titles = "layers", "rows", "ours, ms", "new rows", "hooks", "ghost", "speed-up", "new rows"
    print(*(f"{title:>9}" for title in titles))
    for layers in "head", "dense":
        job = JobConfig.model_validate({"tuning": {"layers": layers}})
        for row_count in 256, 4096, 32_768:
            indices = np.random.default_rng(0).choice(np.flatnonzero(model.public_labels >= 0), row_count)
            case = model, job, model.public_rows[indices], model.public_labels[indices]
            fedids_ms = [measure_milliseconds(make_fedids_step(*case, same_rows)) for same_rows in (True, False)]
            opacus_ms = [measure_milliseconds(make_opacus_step(*case, mode)) for mode in ("hooks", "ghost")]
            values = *fedids_ms, *opacus_ms, *(min(opacus_ms) / duration_ms for duration_ms in fedids_ms)
            print(f"{layers:>9} {row_count:9,}", *(f"{value:9.1f}" for value in values))


if __name__ == "__main__":
    main()
