"""The interface of a detector. To add one, subclass `Detector` and list it in `pipeline.DETECTOR_TYPES`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.events.alert import Alert
from common.model.artifact import Model
from common.packets.records import RecordArray

END_OF_INPUT = 1 << 62  # the `clock` of the last batch


class FlowBatch(NamedTuple):
    """Consecutive flow records, in clock order. The arrays are parallel, and are empty if only time has passed.

    All detectors share the arrays, and the meter reuses them: do not modify them, and copy whatever is kept.
    """

    records: RecordArray  # FLOW_RECORD, interim and final
    observations: RecordArray  # OBSERVATION; those with the ALLOWED flag must raise no alert
    probabilities: NDArray[np.float32]  # one column for each of the model's classes
    clock: int  # monotonic time in µs; no later batch has an earlier record


class Watermark(NamedTuple):
    """States that a detector has processed its input up to `clock`, so that incidents that are due can close.

    Only a detector with an `ActivityTracker` needs it, to stop counting at exactly the incident's `close_time`.
    """

    clock: int


class Detector(ABC):
    """Takes batches of records and returns alerts. The pipeline's correlator turns the alerts into incidents."""

    def __init__(self, model: Model, seed: int) -> None:
        """`seed` must key every hash of an address that affects an alert; see `hash_keys`."""
        self.model = model
        self.seed = seed

    @abstractmethod
    def process_flows(self, batch: FlowBatch) -> Iterable[Alert | Watermark]:
        """Return the alerts up to `batch.clock`, in clock order. They must not depend on how the input is batched.

        A generator is resumed only after the correlator has handled the item that it last yielded.
        """

    def swap_model(self, model: Model) -> None:
        """Continue with `model`. An override that raises must leave the detector unchanged."""
        self.model = model
