"""The winners of tuning, in one JSON file for each processor model and instruction set.

A file never describes a kernel: a record only selects one of its workload's candidates. What
cannot be used is left where it is, with a warning.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
import secrets
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs

from faltung.files import write_whole
from faltung.notation import format_workload, parse_workload
from faltung.schedule.nearby import tunable
from faltung.schedule.records import Cpu, Schedule
from faltung.workload import Workload

FORMAT = 1
_INPUTS = "dense", "relu"
_LOCK_SECONDS = 60


class TuningWarning(UserWarning):
    """A tuning record, or a file of them, is ignored."""


class Key(NamedTuple):
    """What a record is for. A `rectified` input comes from a ReLU."""

    workload: Workload
    dtype: np.dtype[Any]
    rectified: bool = False


class Winner(NamedTuple):
    """The quickest schedule, its time, and that of the default."""

    schedule: Schedule
    seconds: float
    default_seconds: float


def folder() -> Path:
    """Where the files are: under FALTUNG_CACHE_DIR or the user's data folder."""
    root = os.environ.get("FALTUNG_CACHE_DIR") or platformdirs.user_data_dir("faltung", False)
    return Path(root).expanduser() / "tuning"


def describe(schedule: Schedule) -> dict[str, Any]:
    """A schedule as JSON. Fields at their defaults are left out, so new ones spoil no record."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(plain, value))
        if not dataclasses.is_dataclass(value):
            return value
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: plain(each) for field, each in fields if each != field.default}

    return dict(plain(schedule))


class Book:
    """The records of one processor in a folder, as they were when it was opened or last saved."""

    def __init__(self, place: Path, model: str, isa: str, cpu: Cpu) -> None:
        name = "-".join(re.findall("[a-z0-9]+", f"{model[:100]} {isa}".lower()))
        self.path = place / f"{name}.v{FORMAT}.json"
        self._owner, self._cpu = {"cpu": model, "isa": isa}, cpu
        self._described: dict[Key, list[object]] = {}
        try:
            self._index(self._read())
        except (OSError, ValueError) as error:
            self._warn(f"the whole file: {error}")

    def find(self, key: Key) -> Schedule | None:
        """The last recorded schedule that is among the candidates."""
        if not (described := self._described.get(key)):
            return None
        if found := self._candidate(key, *described):
            return found
        self._warn(f"the record of {format_workload(key.workload)}: it names no valid schedule")
        return None

    def save(self, winners: Mapping[Key, Winner]) -> None:
        """Merge with what the file now holds. Only usable records of the same keys are replaced."""
        import filelock  # It takes long to import, and most programs only read.

        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self.path.with_suffix(".lock"), _LOCK_SECONDS):
            try:
                records = [r for r in self._read() if not self._is_replaced(r, winners)]
            except ValueError as error:
                aside = self.path.with_suffix(f".{secrets.token_hex(4)}.unreadable")
                self.path.rename(aside)
                self._warn(f"the whole file, which is now {aside.name}: {error}")
                records = []
            records += [
                {
                    **self._owner,
                    "dtype": key.dtype.name,
                    "workload": format_workload(key.workload),
                    "input": _INPUTS[key.rectified],
                    "schedule": describe(winner.schedule),
                    "seconds": round(winner.seconds, 9),
                    "default_seconds": round(winner.default_seconds, 9),
                }
                for key, winner in winners.items()
            ]
            lines = ",\n".join(map(json.dumps, records))
            with write_whole(self.path) as file:
                file.write(f'{{"format": {FORMAT}, "records": [\n{lines}\n]}}\n'.encode())
        self._index(records)

    def _read(self) -> list[Any]:
        try:
            content = json.loads(self.path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        match content:
            case {"format": version, "records": [*records]} if version == FORMAT:
                return records
        raise ValueError(f"it does not hold records of format {FORMAT}")

    def _key(self, record: Any) -> Key:
        match record:
            case {
                "dtype": "float32" | "float64" as dtype,
                "workload": str(workload),
                "input": "dense" | "relu" as kind,
                "schedule": dict(),
            }:
                if any(record.get(field) != own for field, own in self._owner.items()):
                    raise ValueError("it is for another processor")
                return Key(parse_workload(workload), np.dtype(dtype), kind == "relu")
        raise ValueError("a field is missing or wrong")

    def _index(self, records: list[Any]) -> None:
        described: dict[Key, list[object]] = {}
        for number, record in enumerate(records, 1):
            try:
                described.setdefault(self._key(record), []).append(record["schedule"])
            except ValueError as error:
                self._warn(f"record {number}: {error}")
        self._described = described

    def _candidate(self, key: Key, *described: object) -> Schedule | None:
        families = tunable(key.workload, key.dtype, self._cpu, key.rectified)
        known = [(describe(s), s) for first, rest in families.items() for s in (first, *rest)]
        return next((s for each in described[::-1] for text, s in known if text == each), None)

    def _is_replaced(self, record: Any, winners: Mapping[Key, Winner]) -> bool:
        try:
            key = self._key(record)
        except ValueError:
            return False
        return key in winners and self._candidate(key, record["schedule"]) is not None

    def _warn(self, what: str) -> None:
        warnings.warn(f"{self.path}: ignoring {what}", TuningWarning, stacklevel=1)
