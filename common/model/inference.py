"""Inference with a model's ONNX graph."""

import os

import numpy as np
from numpy.typing import NDArray

from common.errors import InvalidDataError
from common.model.artifact import Model

# ONNX Runtime reads this at import. Without it, it writes a device id and tries to send telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

INFERENCE_BATCH_SIZE = 1024  # intermediate values fit in the CPU cache


class OnnxSession:
    """Runs a graph with one matrix as input and one as output, on the caller's thread."""

    def __init__(self, graph: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_mem_pattern = False  # it would cache a memory plan for each batch size
        options.log_severity_level = 4
        # A graph may reference external weight files, and a gateway's graph comes from the SOC.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        # A fallback to another provider would print on standard output.
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=False)

    def run(self, rows: NDArray[np.float32], output_count: int) -> NDArray[np.float32]:
        """Return the first `output_count` outputs for each of `rows`. A NaN input is replaced by 0."""
        outputs = np.empty((len(rows), output_count), np.float32)
        for start in range(0, len(rows), INFERENCE_BATCH_SIZE):
            batch = np.ascontiguousarray(rows[start : start + INFERENCE_BATCH_SIZE], np.float32)
            if np.isnan(batch.max()):
                batch = np.nan_to_num(batch)
            outputs[start : start + INFERENCE_BATCH_SIZE] = self._session.run(None, {"rows": batch})[0][
                :, :output_count
            ]
        return outputs


class Predictor:
    """Computes a model's class probabilities. The constructor raises InvalidDataError if the graph does not run."""

    def __init__(self, model: Model) -> None:
        self._class_count = len(model.classes)
        try:
            self._session = OnnxSession(model.graph)
            self.predict_probabilities(np.zeros((2, len(model.columns)), np.float32))
        except Exception as error:  # ONNX Runtime's errors have no narrower base class
            raise InvalidDataError(f"model {model.id} is corrupt: its graph does not run ({error})") from None

    def predict_probabilities(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return one column for each class. `rows` holds raw values, in the order of the model's `columns`."""
        return self._session.run(rows, self._class_count)
