"""The table of attack classes."""

import subprocess
import sys

from common.class_labels import BUILTIN_ATTACK_CLASSES
from common.events.attack_classes import ATTACK_CLASSES, LEARNED_SIGNATURE_IDS, get_attack_class


def test_every_output_of_the_aggregate_classifier_has_a_row():
    assert set(BUILTIN_ATTACK_CLASSES) <= ATTACK_CLASSES.keys()


def test_signature_ids_are_distinct_local_ids_outside_the_learned_range():
    signature_ids = {attack_class.signature_id for attack_class in ATTACK_CLASSES.values()}
    assert len(signature_ids) == len(ATTACK_CLASSES)
    assert all(1_000_000 <= signature_id < LEARNED_SIGNATURE_IDS.start for signature_id in signature_ids)


def test_learned_class_has_a_signature_id_derived_from_its_name():
    crc32_check_value = 0xCBF43926  # of "123456789"
    assert get_attack_class("123456789").signature_id == 1_910_000 + crc32_check_value % 90_000


def test_events_package_does_not_import_numba():
    code = "import sys, common.events.alert, common.events.incident_report; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
