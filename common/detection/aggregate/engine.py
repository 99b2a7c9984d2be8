"""The compiled loop of the aggregate detector: observations update aggregates, and changed aggregates are evaluated.

An evaluation is delayed, so that it covers a whole burst. The loop returns to Python only for a detection. It runs on
the observations' own clock, so the results do not depend on the batch size.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.detection.aggregate.classifier import (
    AggregateClassifier,
    Float32Array,
    count_flagged_flows,
    predict_probabilities,
    select_class,
)
from common.detection.aggregate.counters import (
    ANY_PROTOCOL,
    BURST_FLOWS,
    BURST_NOT_ESTABLISHED_PACKETS,
    CLASS_COUNT,
    INCIDENT_BINDING,
    OBSERVATIONS,
)
from common.detection.aggregate.features import AGGREGATE_FEATURES, extract_features
from common.detection.aggregate.keys import (
    BY_DST,
    BY_SRC,
    BY_SRC_SERVICE,
    KEY_TYPES,
    compute_aggregate_key,
    compute_key_hashes,
)
from common.detection.aggregate.table import (
    AggregateTable,
    create_aggregate_table,
    find_or_admit_aggregate,
    prefetch_aggregates,
    update_aggregate,
)
from common.detection.aggregate.thresholds import NO_CLASS, get_eligible_classes, match_threshold_rules
from common.detection.hash_keys import PUBLIC_SEED, derive_hash_keys
from common.detection.incidents.statistics import INCIDENT_STATS, MAX_OPEN_INCIDENTS, add_to_incident
from common.detection.observations import ALLOWED, NEW_FLOW, OBSERVATION
from common.jit.decorators import jit_function, jit_inline, jit_kernel
from common.packets.records import SECOND_US, Record, RecordArray

HISTORY_SIZE = 1 << 16  # observations
BY_AGGREGATE_MODEL, BY_FLOW_MODEL = range(2)  # the origin of an alert, and an index into an aggregate's `bindings`

_EVALUATION_DELAY_US = 7 * SECOND_US // 10
_MAX_DELAY_OBSERVATIONS = HISTORY_SIZE // 4  # so that a fast flood's start is still in the history at its evaluation
_TIMER_CAPACITY = 4 * _MAX_DELAY_OBSERVATIONS
_REEVALUATION_INTERVAL_US = 10 * SECOND_US
_PREFETCH_DISTANCE = 3  # observations

_SCALARS = np.dtype(
    [("seed", "u8"), ("port_key", "u8"), ("observation_count", "i8"), ("timer_head", "i8"), ("timer_tail", "i8")]
)
_EVALUATION_TIMER = np.dtype(
    [("deadline", "i8"), ("max_observation_count", "i8"), ("key", "u8"), ("slot", "i4"), ("key_type", "i4")]
)
DETECTION = np.dtype(
    [
        ("clock", "i8"),
        ("key", "u8"),
        ("slot", "i8"),
        ("key_type", "i8"),
        ("eligible_classes", "i8"),  # one bit for each of BUILTIN_ATTACK_CLASSES
        ("attack_class", "i8"),  # the aggregate model's index into BUILTIN_ATTACK_CLASSES, or NO_CLASS
        ("probability", "f8"),
        ("predicted_class", "i8"),  # the flow model's class that has enough flagged flows, or 0
        ("flagged_flow_count", "f8"),
    ]
)


class EngineState(NamedTuple):
    scalars: RecordArray  # one element, like `detection` and `features`
    table: AggregateTable
    evaluation_timers: RecordArray  # a ring buffer, earliest deadline first
    history: RecordArray  # a ring buffer of the most recent observations
    history_keys: NDArray[np.uint64]  # their aggregate keys, indexed by (key type, history index)
    incident_stats: RecordArray  # indexed by the incident's serial modulo MAX_OPEN_INCIDENTS
    detection: RecordArray  # the result of the last evaluation
    features: RecordArray  # of the aggregate that was evaluated last
    feature_vector: Float32Array  # a view of `features`
    class_probabilities: Float32Array


def create_engine_state(seed: int) -> EngineState:
    """Unless `seed` is PUBLIC_SEED, observations must pass through `hash_addresses` before `process_observations`."""
    scalars, features = np.zeros(1, _SCALARS), np.zeros(1, AGGREGATE_FEATURES)
    scalars["seed"], scalars["port_key"] = seed, derive_hash_keys(seed)["port"]
    return EngineState(
        scalars=scalars,
        table=create_aggregate_table(),
        evaluation_timers=np.zeros(_TIMER_CAPACITY, _EVALUATION_TIMER),
        history=np.zeros(HISTORY_SIZE, OBSERVATION),
        history_keys=np.zeros((len(KEY_TYPES), HISTORY_SIZE), np.uint64),
        incident_stats=np.zeros(MAX_OPEN_INCIDENTS, INCIDENT_STATS),
        detection=np.zeros(1, DETECTION),
        features=features,
        feature_vector=features.view(np.float32),
        class_probabilities=np.zeros(1 + CLASS_COUNT, np.float32),
    )


@jit_inline
def _is_keyed(engine: EngineState) -> bool:
    return engine.scalars[0].seed != PUBLIC_SEED


@jit_inline
def _needs_evaluation(aggregate: Record, clock: int) -> bool:
    observation_count = aggregate.counts[OBSERVATIONS]
    if aggregate.is_scheduled or (observation_count < 4 and aggregate.counts[BURST_NOT_ESTABLISHED_PACKETS] < 100):
        return False
    return (
        aggregate.change_score >= min(observation_count / 8, 64)
        or clock - aggregate.last_evaluation_time >= _REEVALUATION_INTERVAL_US
    )


@jit_inline
def _matches_binding(binding: Record, observation: Record, key_type: int) -> bool:
    peer_hash = observation.src_hash if key_type == BY_DST else observation.dst_hash
    if not observation.state_flags & binding.state_flags or (binding.peer_hash and binding.peer_hash != peer_hash):
        return False
    is_same_protocol = binding.protocol == ANY_PROTOCOL or binding.protocol == observation.protocol
    return is_same_protocol and (not binding.predicted_class or binding.predicted_class == observation.predicted_class)


@jit_inline
def _is_incident_open(engine: EngineState, serial: int) -> bool:
    return serial != 0 and engine.incident_stats[serial % MAX_OPEN_INCIDENTS].serial == serial


@jit_inline
def _attribute_observation(engine: EngineState, aggregate: Record, key_type: int, observation: Record) -> None:
    """Add `observation` to an incident that `aggregate` is bound to, if it matches the binding."""
    for origin in (BY_FLOW_MODEL, BY_AGGREGATE_MODEL):
        binding = aggregate.bindings[origin]
        # The later records of a flow can lag behind its alerts.
        grace_us = 0 if observation.state_flags & NEW_FLOW else _REEVALUATION_INTERVAL_US
        if (
            observation.clock <= binding.expires_at + grace_us
            and not observation.incident_serial
            and _is_incident_open(engine, binding.serial)
            and _matches_binding(binding, observation, key_type)
        ):
            stats = engine.incident_stats[binding.serial % MAX_OPEN_INCIDENTS]
            add_to_incident(stats, observation, False, binding.is_reflected, _is_keyed(engine))


@jit_inline
def _add_observation(engine: EngineState, new_observation: Record, scores: Float32Array) -> None:
    """Append to the history, update the observation's three aggregates, and schedule their evaluation."""
    scalars, table = engine.scalars[0], engine.table
    history_index = scalars.observation_count % HISTORY_SIZE
    scalars.observation_count += 1
    engine.history[history_index] = new_observation
    observation = engine.history[history_index]
    hashes, target_flow_count = compute_key_hashes(observation, scalars.port_key, _is_keyed(engine)), np.float32(0)
    for key_type in (BY_SRC_SERVICE, BY_DST, BY_SRC):  # the most specific key has priority in attribution
        key = engine.history_keys[key_type, history_index] = compute_aggregate_key(hashes, key_type)
        slot = find_or_admit_aggregate(table, key_type, key, observation)
        if slot < 0:
            continue
        aggregate = table.aggregates[slot]
        update_aggregate(table, slot, key_type, observation, hashes, scores)
        if key_type == BY_DST:
            target_flow_count = aggregate.counts[BURST_FLOWS]
        aggregate.target_flow_count = target_flow_count
        _attribute_observation(engine, aggregate, key_type, observation)
        if _needs_evaluation(aggregate, observation.clock):
            timer = engine.evaluation_timers[scalars.timer_tail % _TIMER_CAPACITY]
            timer.deadline = observation.clock + _EVALUATION_DELAY_US
            timer.max_observation_count = scalars.observation_count + _MAX_DELAY_OBSERVATIONS
            timer.key, timer.slot, timer.key_type = key, slot, key_type
            scalars.timer_tail += 1
            aggregate.is_scheduled = True


@jit_function
def _evaluate_aggregate(
    engine: EngineState, classifier: AggregateClassifier, hidden: Float32Array, timer: Record, clock: int
) -> bool:
    """Evaluate the aggregate of `timer` into `engine.detection`. Return whether either model detects an attack."""
    if engine.table.keys[timer.slot] != timer.key:  # evicted since it was scheduled
        return False
    aggregate, detection, key_type = engine.table.aggregates[timer.slot], engine.detection[0], timer.key_type
    aggregate.is_scheduled, aggregate.change_score, aggregate.last_evaluation_time = False, 0, clock
    detection.clock, detection.key, detection.slot, detection.key_type = clock, timer.key, timer.slot, key_type

    detection.attack_class, detection.eligible_classes = NO_CLASS, get_eligible_classes(aggregate, key_type)
    if detection.eligible_classes:
        extract_features(aggregate, engine.features[0])
        predict_probabilities(classifier, key_type, engine.feature_vector, hidden, engine.class_probabilities)
        class_index, detection.probability = select_class(engine.class_probabilities, detection.eligible_classes)
        if detection.probability >= classifier.threshold:
            detection.attack_class = class_index
        elif classifier.threshold <= 1:
            detection.attack_class = match_threshold_rules(aggregate, key_type)
            detection.probability = classifier.threshold
        # Connections that were opened for an attack remain part of it for as long as they stay open.
        binding = aggregate.bindings[BY_AGGREGATE_MODEL]
        if (
            detection.attack_class == NO_CLASS
            and key_type == BY_SRC_SERVICE
            and _is_incident_open(engine, binding.serial)
            and detection.eligible_classes >> binding.attack_class & 1
        ):
            detection.attack_class = binding.attack_class

    detection.flagged_flow_count = count_flagged_flows(aggregate)
    has_enough_flows = detection.flagged_flow_count >= classifier.min_flagged_flows[aggregate.predicted_class]
    detection.predicted_class = aggregate.predicted_class if has_enough_flows else 0
    return detection.attack_class != NO_CLASS or detection.predicted_class != 0


@jit_kernel
def process_observations(
    engine: EngineState,
    classifier: AggregateClassifier,
    hidden: Float32Array,
    observations: RecordArray,
    scores: Float32Array,
    until: int,
) -> tuple[int, bool]:
    """Process `observations` up to the clock `until`, or up to the first detection.

    `scores` holds each observation's probability of each of BUILTIN_ATTACK_CLASSES, and `hidden` is scratch space for
    the classifier. Return the number of observations consumed, and whether `engine.detection` holds a detection.
    """
    scalars, index = engine.scalars[0], 0
    while True:
        clock = min(observations[index].clock, until) if index < len(observations) else until
        while scalars.timer_head < scalars.timer_tail:
            timer = engine.evaluation_timers[scalars.timer_head % _TIMER_CAPACITY]
            is_count_reached = timer.max_observation_count <= scalars.observation_count
            if timer.deadline >= clock and not is_count_reached:
                break
            scalars.timer_head += 1
            evaluation_time = timer.deadline
            if is_count_reached:
                evaluation_time = engine.history[(scalars.observation_count - 1) % HISTORY_SIZE].clock
            if _evaluate_aggregate(engine, classifier, hidden, timer, evaluation_time):
                return index, True
        if index == len(observations) or observations[index].clock > until:
            return index, False
        if index + _PREFETCH_DISTANCE < len(observations):
            upcoming = observations[index + _PREFETCH_DISTANCE]
            hashes = compute_key_hashes(upcoming, scalars.port_key, _is_keyed(engine))
            prefetch_aggregates(engine.table, hashes, upcoming)
        observation = observations[index]
        if observation.sent_packets + observation.received_packets and not observation.state_flags & ALLOWED:
            _add_observation(engine, observation, scores[index])
        index += 1


@jit_kernel
def _scan_history(
    engine: EngineState, key_type: int, key: np.uint64, bindings: RecordArray, indices: NDArray[np.intp]
) -> int:
    """Write the matching history indices to `indices`, and return their number. `bindings` has one element or none."""
    observation_count, match_count = engine.scalars[0].observation_count, 0
    for position in range(max(0, observation_count - HISTORY_SIZE), observation_count):
        index = position & (HISTORY_SIZE - 1)
        if engine.history_keys[key_type, index] != key:
            continue
        observation = engine.history[index]
        serial = observation.incident_serial
        is_in_closed_incident = serial != 0 and not _is_incident_open(engine, serial)
        if not len(bindings) or (_matches_binding(bindings[0], observation, key_type) and not is_in_closed_incident):
            indices[match_count] = index
            match_count += 1
    return match_count


def find_history_indices(
    engine: EngineState, key_type: int, key: np.uint64, binding: np.void | None = None
) -> NDArray[np.intp]:
    """Return the history indices of an aggregate's observations, oldest first.

    With `binding`, return only those that match it and belong to no closed incident.
    """
    indices = np.empty(HISTORY_SIZE, np.intp)
    bindings = np.array([] if binding is None else [binding], INCIDENT_BINDING)
    return indices[: _scan_history(engine, key_type, key, bindings, indices)]


@jit_kernel
def _add_history_to_incident(
    engine: EngineState, bindings: RecordArray, indices: NDArray[np.intp], starts_flow: NDArray[np.bool_]
) -> None:
    binding = bindings[0]
    stats = engine.incident_stats[binding.serial % MAX_OPEN_INCIDENTS]
    for position in range(len(indices)):
        observation = engine.history[indices[position]]
        add_to_incident(stats, observation, starts_flow[position], binding.is_reflected, _is_keyed(engine))


def backfill_incident(engine: EngineState, binding: np.void, indices: NDArray[np.intp]) -> None:
    """Add the history's observations at `indices` to the incident of `binding`.

    For an incident that is still empty, a flow that began before these observations is counted too.
    """
    observations = engine.history.take(indices)
    starts_flow = observations["state_flags"] & NEW_FLOW != 0
    if not starts_flow.all() and not engine.incident_stats[binding["serial"] % MAX_OPEN_INCIDENTS]["packet_count"]:
        host_pairs = observations["src_hash"] ^ observations["dst_hash"] << np.uint64(16)
        flow_hashes = observations["src_port"].astype(np.uint64) << np.uint64(48) ^ host_pairs
        starts_flow[np.unique(flow_hashes, return_index=True)[1]] = True
    _add_history_to_incident(engine, np.array([binding], INCIDENT_BINDING), indices, starts_flow)
