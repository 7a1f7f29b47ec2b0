"""Checksummed bytes on disk, private to the user.

Entries hold machine code, so one that is damaged, or that another user could have written, counts
as missing. The cache only saves time: no failure to read or write it reaches the caller.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
import tempfile
from pathlib import Path

import platformdirs

MAX_BYTES = 64 << 20

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_UNAVAILABLE = (OSError, RuntimeError)  # The second is raised for a user with no home folder.
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+\.partial)?")
# Follow no link, never wait on a pipe, and on Windows translate no line ends.
_READ_FLAGS = os.O_RDONLY | sum(
    getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY")
)

# Bytes that this process may still write to each folder before it measures the folder again.
_allowance: dict[Path, int] = {}


def directory() -> Path:
    """The folder that holds the entries, under FALTUNG_CACHE_DIR or the user's cache folder."""
    root = os.environ.get("FALTUNG_CACHE_DIR") or platformdirs.user_cache_dir("faltung", False)
    return Path(root).expanduser() / "kernels"


def read(key: str) -> bytes | None:
    """The bytes last written under `key`, or None if there are none that can be trusted."""
    try:
        path = _path(key)
        if not _is_private(path.parent.stat()):
            return None
        with open(path, "rb", opener=lambda name, _: os.open(name, _READ_FLAGS)) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and _is_private(status)):
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except _UNAVAILABLE:
        return None
    if checksum != _checksum(key, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by this time, since many systems keep no access times.
    return data


def write(key: str, data: bytes) -> None:
    """Store `data` under `key` if that is possible. Readers see the whole entry or none of it."""
    with contextlib.suppress(*_UNAVAILABLE):
        path = _path(key)
        folder = path.parent
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(folder.stat()):
            return
        _make_room(folder, _CHECKSUM_BYTES + len(data))
        handle, partial = tempfile.mkstemp(".partial", f"{path.name}.", folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(key, data) + data)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"


def _checksum(key: str, data: bytes) -> bytes:
    """Covers the key too, so that an entry under another's name is refused."""
    return hashlib.sha256(key.encode() + b"\0" + data).digest()


def _is_private(status: os.stat_result) -> bool:
    if sys.platform == "win32":
        return True  # Access lists, which stat does not show, protect the user's folders there.
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _make_room(folder: Path, nbytes: int) -> None:
    """Delete the least recently used entries until `nbytes` more fit under MAX_BYTES.

    Listing a full cache is slow, so this frees a sixteenth more, which later writes use up.
    """
    if _allowance.get(folder, 0) < nbytes:
        _allowance[folder] = nbytes + MAX_BYTES // 16
        entries = sorted(_entries(folder))
        excess = sum(size for _, size, _ in entries) + _allowance[folder] - MAX_BYTES
        for _, size, path in entries:
            if excess <= 0:
                break
            with contextlib.suppress(OSError):
                Path(path).unlink()
            excess -= size
    _allowance[folder] -= nbytes


def _entries(folder: Path) -> list[tuple[int, int, str]]:
    """Time of last use, size and path of each file that this module wrote."""
    found = []
    with os.scandir(folder) as listing:
        for entry in listing:
            with contextlib.suppress(OSError):  # Another process may be evicting too.
                if _OWN_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    found.append((status.st_mtime_ns, status.st_size, entry.path))
    return found
