"""Classifies the flow meter's records with a model."""

import numpy as np
from numpy.typing import NDArray

from common.errors import InvalidDataError
from common.flows.feature_schema import FEATURE_NAMES
from common.flows.records import FLOW_RECORD
from common.jit.decorators import jit_kernel
from common.jit.hashing import mix_hash
from common.jit.intrinsics import to_int64
from common.model.artifact import Model
from common.model.inference import Predictor
from common.packets.records import RecordArray

METER_DIALECT = "fedids"
_FIRST_FEATURE_WORD = FLOW_RECORD.fields[FEATURE_NAMES[0]][1] // 8  # type: ignore[index]
_CACHE_SIZE = 256


@jit_kernel
def _gather_distinct_rows(
    words: NDArray[np.float64],
    columns: NDArray[np.int64],
    inputs: NDArray[np.float32],
    input_bits: NDArray[np.uint32],
    input_indices: NDArray[np.intp],
    cache: NDArray[np.intp],
) -> int:
    """Copy `columns` of each row of `words` to `inputs`, omitting duplicates. Return the number of rows copied.

    `input_bits` is an integer view of `inputs`. `input_indices` receives the index in `inputs` of each row. `cache` is
    a direct-mapped table of such indices, initially -1, so a duplicate whose entry was overwritten is copied again.
    """
    distinct_count = 0
    for row in range(len(words)):
        checksum = 0
        for column in range(len(columns)):
            inputs[distinct_count, column] = words[row, columns[column]]
        for column in range(len(columns)):
            checksum += to_int64(input_bits[distinct_count, column]) * (2 * column + 1)
        bucket = mix_hash(np.uint64(0), checksum) % np.uint64(_CACHE_SIZE)
        cached_index = cache[bucket]
        is_distinct = cached_index < 0
        if not is_distinct:
            for column in range(len(columns)):
                is_distinct |= input_bits[cached_index, column] != input_bits[distinct_count, column]
        if is_distinct:
            cache[bucket] = distinct_count
            distinct_count += 1
        input_indices[row] = cache[bucket]
    return distinct_count


class FlowClassifier:
    """Scans and floods consist of identical feature vectors, so each batch is deduplicated before inference."""

    def __init__(self, model: Model) -> None:
        if model.dialect != METER_DIALECT or not set(model.columns) <= set(FEATURE_NAMES):
            raise InvalidDataError(
                f"model {model.id} was trained on {model.dialect} tables, whose columns are defined differently "
                f"from the flow meter's; use a model of the {METER_DIALECT} dialect"
            )
        self._predictor = Predictor(model)
        self._columns = np.array([_FIRST_FEATURE_WORD + FEATURE_NAMES.index(name) for name in model.columns], np.int64)

    def predict_probabilities(self, records: RecordArray) -> NDArray[np.float32]:
        """Return one row for each FLOW_RECORD in `records`, and one column for each of the model's classes."""
        words = np.ascontiguousarray(records).view(np.float64).reshape(len(records), FLOW_RECORD.itemsize // 8)
        inputs = np.empty((len(records), len(self._columns)), np.float32)
        input_indices, cache = np.empty(len(records), np.intp), np.full(_CACHE_SIZE, -1, np.intp)
        distinct_count = _gather_distinct_rows(
            words, self._columns, inputs, inputs.view(np.uint32), input_indices, cache
        )
        return self._predictor.predict_probabilities(inputs[:distinct_count]).take(input_indices, axis=0)
