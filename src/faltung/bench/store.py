"""Exported and converted models, kept beside the kernel cache so that a rerun is quick."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from faltung.cpu.jit import cache

if TYPE_CHECKING:
    import onnx

MAX_BYTES = 4 << 30


def stored(key: object, fill: Callable[[Path], object]) -> Path:
    """The folder that `fill` wrote for a key with this `repr`. It appears whole or not at all."""
    root = cache.directory().resolve().with_name("models")
    folder = root / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.entry"
    if not folder.is_dir():
        for parent in (root.parent, root):
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with TemporaryDirectory(".entry", dir=root) as partial:
            fill(Path(partial))
            with contextlib.suppress(OSError):  # Another process was quicker.
                Path(partial).rename(folder)
        _make_room(root, folder)
    os.utime(folder)
    return folder


def stored_model(model: onnx.ModelProto) -> Path:
    """The model as a file, whose path is the same whenever its content is."""
    data, name = model.SerializeToString(), "model.onnx"
    return stored(hashlib.sha256(data).digest(), lambda to: (to / name).write_bytes(data)) / name


def _make_room(root: Path, newest: Path) -> None:
    """Delete the least recently used entries beyond MAX_BYTES, but never the newest."""
    total = 0
    with contextlib.suppress(FileNotFoundError):  # Another process is at work here too.
        for folder in sorted(root.glob("*.entry"), key=os.path.getmtime, reverse=True):
            total += sum(file.stat().st_size for file in folder.rglob("*"))
            if total > MAX_BYTES and folder != newest:
                shutil.rmtree(folder)
