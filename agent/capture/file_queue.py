"""Queues the capture files that arrive while the gateway reads an earlier one."""

import logging
import os
import queue
import stat
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from inotify_simple import Event, INotify, flags

from agent.capture.write_probe import is_open_for_writing
from common.errors import StorageError, format_error

log = logging.getLogger(__name__)

FileVersion = tuple[int, int]  # size in bytes, and modification time in ns

MAX_OPEN_FILES = 256  # queued behind a single path
RESCAN_INTERVAL_SECONDS = 2  # for what inotify does not report, such as a file written by another NFS client
MIN_UNMODIFIED_SECONDS = 2  # before a file that was found by a scan counts as complete
TEMPORARY_SUFFIXES = (".tmp", ".part", ".partial", ".filepart")
_EVENT_TIMEOUT_MS = 200
_ARRIVAL_EVENTS = flags.CLOSE_WRITE | flags.MOVED_TO
_WATCHED_EVENTS = _ARRIVAL_EVENTS | flags.MODIFY | flags.MOVED_FROM | flags.DELETE


class FileVersionIndex(Protocol):
    """Persists the version of each file that has been read, by file name."""

    def get_versions(self) -> dict[str, FileVersion]: ...

    def update_versions(self, versions: Mapping[str, FileVersion | None]) -> None: ...


class QueuedFile(NamedTuple):
    path: Path
    version: FileVersion
    descriptor: int | None = None  # keeps a file readable after another has replaced it; the consumer closes it

    @property
    def readable_path(self) -> Path:
        return self.path if self.descriptor is None else Path(f"/proc/self/fd/{self.descriptor}")


class CaptureQueue(ABC):
    """Watches one directory on a thread. A file is queued once it has been renamed into it, or written and closed."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._files: queue.Queue[QueuedFile] = queue.Queue()
        self._names_being_written: set[str] = set()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._watch_directory, daemon=True)

    def __enter__(self) -> Self:
        self._inotify = INotify()
        self._inotify.add_watch(self._directory, _WATCHED_EVENTS)
        self._queue_initial_files()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join(timeout=10)
        self._inotify.close()

    @property
    def pending_count(self) -> int:
        return self._files.qsize()

    def get_next_file(self, timeout: float) -> QueuedFile | None:
        try:
            return self._files.get(timeout=timeout)
        except queue.Empty:
            return None

    @abstractmethod
    def mark_read(self, files: Iterable[QueuedFile]) -> None:
        """Record that the incidents and flows of `files` are on disk."""

    @abstractmethod
    def _accepts_name(self, name: str) -> bool: ...

    @abstractmethod
    def _queue_initial_files(self) -> None: ...

    @abstractmethod
    def _queue_if_new(self, name: str, was_renamed: bool = False) -> None: ...

    @abstractmethod
    def _scan_directory(self) -> None: ...

    def _is_complete(self, name: str, status: os.stat_result) -> bool:
        """Whether a file that was found by a scan can be read. inotify misses writes from before the watch began."""
        return (
            stat.S_ISREG(status.st_mode)
            and status.st_size > 0
            and abs(time.time() - status.st_mtime) >= MIN_UNMODIFIED_SECONDS
            and name not in self._names_being_written
            and not is_open_for_writing(self._directory / name)
        )

    def _watch_directory(self) -> None:
        next_scan_at, last_error = time.monotonic() + RESCAN_INTERVAL_SECONDS, ""
        while not self._stop_event.is_set():
            try:
                self._queue_arrivals(self._read_arrivals(_EVENT_TIMEOUT_MS))
                if (started_at := time.monotonic()) >= next_scan_at:
                    next_scan_at = started_at + RESCAN_INTERVAL_SECONDS
                    self._inotify.add_watch(self._directory, _WATCHED_EVENTS)  # it may have been recreated
                    self._scan_directory()
                    next_scan_at += 100 * (time.monotonic() - started_at)  # a large directory takes 1% of a core
                    last_error = ""
            except OSError as error:
                if last_error != (last_error := format_error(error)):
                    log.error("cannot watch for capture files: %s", last_error)

    def _read_arrivals(self, timeout_ms: int) -> list[Event]:
        """Track which files are being written, and return the events of those that have become complete."""
        arrivals = []
        for event in self._inotify.read(timeout_ms):
            if event.mask & flags.Q_OVERFLOW:  # a file's closing may be among the lost events
                self._names_being_written.clear()
            elif event.mask & flags.MODIFY:
                self._names_being_written.add(event.name)
            else:
                self._names_being_written.discard(event.name)
                if event.mask & _ARRIVAL_EVENTS and self._accepts_name(event.name):
                    arrivals.append(event)
        return arrivals

    def _queue_arrivals(self, arrivals: list[Event]) -> None:
        for event in arrivals:
            with suppress(FileNotFoundError):
                self._queue_if_new(event.name, was_renamed=bool(event.mask & flags.MOVED_TO))


class SinglePathQueue(CaptureQueue):
    """Each file that appears at one path. It is opened on arrival, so the queue does not outlast the process."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.parent)
        self._path = path
        self._last_descriptor: int | None = None  # held so that a later file cannot reuse the inode number
        self._last_identity: tuple[int, FileVersion] | None = None
        self._last_renamed_identity: tuple[int, FileVersion] | None = None

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if (replaced_count := self.pending_count - 1) > 0:  # the newest is still at the path
            log.warning("%s: %d replaced files were not read; a spool directory keeps them", self._path, replaced_count)

    def mark_read(self, files: Iterable[QueuedFile]) -> None:
        """Nothing is recorded: every start reads the file that is at the path."""

    def _accepts_name(self, name: str) -> bool:
        return name == self._path.name

    def _queue_initial_files(self) -> None:
        if not is_open_for_writing(self._path):
            self._queue_if_new(self._path.name)

    def _scan_directory(self) -> None:
        with suppress(FileNotFoundError):
            status = self._path.stat()
            is_new = (status.st_ino, _get_version(status)) != self._last_identity
            if is_new and self._is_complete(self._path.name, status):
                self._queue_if_new(self._path.name)

    def _queue_if_new(self, name: str, was_renamed: bool = False) -> None:
        descriptor = os.open(self._path, os.O_PATH)
        status = os.fstat(descriptor)
        identity = status.st_ino, _get_version(status)
        if was_renamed:
            if identity == self._last_renamed_identity:
                self._log_lost_file("it was replaced before it could be opened")
            self._last_renamed_identity = identity
        if identity != self._last_identity and stat.S_ISREG(status.st_mode):
            if self.pending_count < MAX_OPEN_FILES:
                self._files.put(QueuedFile(self._path, _get_version(status), os.dup(descriptor)))
            else:
                self._log_lost_file(f"{MAX_OPEN_FILES} files are queued already")
        if self._last_descriptor is not None:
            os.close(self._last_descriptor)
        self._last_descriptor, self._last_identity = descriptor, identity

    def _log_lost_file(self, reason: str) -> None:
        log.error("%s: a file was skipped, because %s; set capture to a spool directory", self._path, reason)


class SpoolQueue(CaptureQueue):
    """Each file of a directory, once, in order of arrival. Files are never changed or deleted."""

    def __init__(self, directory: Path, open_index: Callable[[], AbstractContextManager[FileVersionIndex]]) -> None:
        super().__init__(directory)
        self._open_index = open_index
        with open_index() as index:
            self._known_versions = index.get_versions()  # read or queued
        self._deleted_names: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._unsaved_versions: dict[str, FileVersion | None] = {}

    def mark_read(self, files: Iterable[QueuedFile]) -> None:
        while not self._deleted_names.empty():
            self._unsaved_versions[self._deleted_names.get()] = None
        self._unsaved_versions |= {file.path.name: file.version for file in files}
        if self._unsaved_versions:
            with suppress(StorageError, OSError), self._open_index() as index:  # the next call retries
                index.update_versions(self._unsaved_versions)
                self._unsaved_versions.clear()

    def _accepts_name(self, name: str) -> bool:
        return not name.startswith(".") and not name.lower().endswith(TEMPORARY_SUFFIXES)

    def _queue_initial_files(self) -> None:
        """After a quick restart the interrupted file may be too recent to count as complete, so this waits for it."""
        ages = (time.time() - status.st_mtime for status in self._stat_files().values())
        if delays := [MIN_UNMODIFIED_SECONDS - age for age in ages if abs(age) < MIN_UNMODIFIED_SECONDS]:
            time.sleep(max(delays))
        self._scan_directory()

    def _stat_files(self) -> dict[str, os.stat_result]:
        statuses = {}
        for path in self._directory.iterdir():
            if self._accepts_name(path.name):
                with suppress(OSError):
                    statuses[path.name] = path.stat()
        return statuses

    def _scan_directory(self) -> None:
        """Files that arrived unobserved are queued by modification time, then by name."""
        statuses = self._stat_files()
        arrivals = self._read_arrivals(0)  # after the scan, so that it knows of every file that is being written
        unobserved_names = statuses.keys() - {event.name for event in arrivals}
        for name in sorted(unobserved_names, key=lambda name: (statuses[name].st_mtime_ns, name)):
            is_new = self._known_versions.get(name) != _get_version(statuses[name])
            if is_new and self._is_complete(name, statuses[name]):
                self._queue_version(name, statuses[name])
        self._queue_arrivals(arrivals)
        for name in self._known_versions.keys() - statuses.keys():
            if not (self._directory / name).exists():
                del self._known_versions[name]
                self._deleted_names.put(name)

    def _queue_if_new(self, name: str, was_renamed: bool = False) -> None:
        self._queue_version(name, (self._directory / name).stat())

    def _queue_version(self, name: str, status: os.stat_result) -> None:
        if stat.S_ISREG(status.st_mode) and self._known_versions.get(name) != (version := _get_version(status)):
            self._known_versions[name] = version
            self._files.put(QueuedFile(self._directory / name, version))


def _get_version(status: os.stat_result) -> FileVersion:
    return status.st_size, status.st_mtime_ns
