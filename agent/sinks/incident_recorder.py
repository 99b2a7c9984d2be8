"""Commits incidents to the journal and derives the EVE log from it. No write error stops detection."""

import json
import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agent.store.flow_buffer import FlowBuffer
from agent.store.incident_journal import IncidentJournal, Transition
from common.errors import StorageError, format_error
from common.events.incident import Incident
from common.storage.rotating_file import RotatingFile
from common.storage.state_directory import is_disk_full

log = logging.getLogger(__name__)

MAX_UNCOMMITTED_TRANSITIONS = 20_000  # held in memory while the journal fails; older ones reach only standard output
_LOG_BATCH_SIZE = 1000


class IncidentRecorder:
    def __init__(self, state_directory: Path, eve_path: Path, on_queued: Callable[[], None] | None) -> None:
        """`on_queued` is called when there is more to send to the SOC. Without it, nothing is queued for a SOC."""
        self.eve_log = RotatingFile(eve_path)
        self.opened_count = 0
        self._journal, self._on_queued = IncidentJournal(state_directory), on_queued
        self._journal.check_format()
        self._uncommitted: deque[Transition] = deque(maxlen=MAX_UNCOMMITTED_TRANSITIONS)
        self._open_ids: set[str] = set()  # of the incidents that this process will close itself
        self._must_close_orphans = self._is_failing = False
        self._is_log_reconciled = False

    @property
    def is_committed(self) -> bool:
        """Whether everything passed to `record_transitions` is on disk."""
        return not self._uncommitted

    def record_transitions(self, transitions: Sequence[Transition]) -> None:
        if not transitions:
            return
        for incident, *_ in transitions:
            if incident.state == "open":
                self._open_ids.add(incident.id)
            else:
                self._open_ids.discard(incident.id)
        try:
            self._commit_backlog()
            transitions = self._commit_transitions(transitions)
        except (StorageError, OSError):
            self._uncommitted += transitions  # `flush` reports the error
        self._count_and_print_incidents([transition.incident for transition in transitions])
        self.flush()

    def close_orphans(self) -> None:
        """Close the incidents that an earlier process left open, now or as soon as the journal can be written."""
        self._must_close_orphans = True
        self.flush()

    def flush(self) -> None:
        """Write whatever is pending, including what failed earlier."""
        try:
            self._commit_backlog()
            if self._must_close_orphans:
                orphans = self._find_orphans()
                closings = self._commit_transitions([Transition(replace(orphan, state="closed")) for orphan in orphans])
                self._must_close_orphans = False
                self._count_and_print_incidents([closing.incident for closing in closings])
            self._write_log()
        except (StorageError, OSError) as error:
            if not self._is_failing:
                log.error("cannot record incidents: %s", format_error(error))
            self._is_failing = True
            self._write_log_without_journal()
        else:
            self._is_failing = False

    def _commit_backlog(self) -> None:
        self._commit_transitions(self._uncommitted)
        self._uncommitted.clear()

    def _commit_transitions(self, transitions: Sequence[Transition]) -> list[Transition]:
        appended = self._journal.append_transitions(transitions, self._on_queued is not None) if transitions else []
        if appended and self._on_queued:
            self._on_queued()
        return appended

    def _count_and_print_incidents(self, incidents: Sequence[Incident]) -> None:
        self.opened_count += sum(incident.state == "open" for incident in incidents)
        try:
            print("".join(map(_format_eve_line, incidents)), end="", flush=True)
        except OSError:  # the reader of standard output has exited
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def _find_orphans(self) -> list[Incident]:
        """The flow buffer has an open incident's latest counts; the journal has only those at its opening."""
        incidents = {incident.id: incident for incident in self._journal.get_open_incidents()}
        with suppress(StorageError, OSError), FlowBuffer(self._journal.state_directory) as buffer:
            incidents |= {incident.id: incident for incident in buffer.list_incidents() if incident.state == "open"}
        return [incident for incident in incidents.values() if incident.id not in self._open_ids]

    def _write_log(self) -> None:
        if not self._is_log_reconciled:  # the log is ahead of the journal's markers after a crash or a failed update
            with suppress(ValueError, LookupError, TypeError, OSError):
                last = json.loads(self.eve_log.recover_last_line())["incident"]
                self._journal.mark_logged(str(last["id"]), str(last["state"]), int(last["packets"]))
            self._is_log_reconciled = True
        while (incidents := self._journal.get_unlogged_incidents(_LOG_BATCH_SIZE)) and self._append_to_log(incidents):
            self._is_log_reconciled = False
            self._journal.mark_logged(incidents[-1].id, incidents[-1].state, incidents[-1].packets)
            self._is_log_reconciled = True

    def _write_log_without_journal(self) -> None:
        """A corrupt journal must not block the log. On a full disk the log waits, so that the SOC gets every line."""
        unlogged = [transition.incident for transition in self._uncommitted if not transition.is_logged]
        if unlogged and not is_disk_full(self._journal.state_directory) and self._append_to_log(unlogged):
            self._uncommitted = deque(
                (transition._replace(is_logged=True) for transition in self._uncommitted), MAX_UNCOMMITTED_TRANSITIONS
            )

    def _append_to_log(self, incidents: Iterable[Incident]) -> bool:
        return self.eve_log.write((_format_eve_line(incident).encode() for incident in incidents), sync=True)


def _format_eve_line(incident: Incident) -> str:
    return json.dumps(incident.to_eve()) + "\n"
