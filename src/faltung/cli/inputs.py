"""Find the files that a command line names, and read them as a network's inputs."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np

from faltung.cli.images import FORMATS, Array, Preprocessing
from faltung.cli.output import MISTAKES, complain
from faltung.graph.model import Graph, Port

SUFFIXES = (".npy", ".npz", *FORMATS)

Job = dict[str | None, Path]
"""The files of one run, by the input that they were named for. The first gives the run its name."""


def input_ports(graph: Graph) -> list[Port]:
    """The inputs, with the sizes that a Caffe file declares, to which images are then resized."""
    return [p._replace(shape=graph.default_shapes.get(p.name, p.shape)) for p in graph.inputs]


def find_jobs(arguments: Sequence[str], ports: Sequence[Port]) -> list[Job]:
    """One job for each file. Named inputs go together by file name; a lone file joins every job."""
    found: dict[str | None, list[Path]] = {}
    for argument in arguments:
        name, path = _split(argument, [port.name for port in ports])
        found.setdefault(name, []).extend(_files(path))
    found = {name: list(dict.fromkeys(paths)) for name, paths in found.items()}
    lead = max(found, key=lambda name: (len(found[name]), name is None))
    jobs: list[Job] = [{lead: path} for path in found.pop(lead)]
    for name, paths in found.items():
        by_stem = {path.stem: path for path in paths}
        if len(by_stem) < len(paths):
            raise ValueError(f"files for {name or 'an input'} differ only in folder or extension")
        for job in jobs:
            if len(paths) > 1 and job[lead].stem not in by_stem:
                raise ValueError(f"{job[lead]} has no file of the same name for the other inputs")
            job[name] = by_stem.get(job[lead].stem, paths[0])
    return jobs


def read_job(job: Job, ports: Sequence[Port], images: Preprocessing) -> dict[str, Array]:
    """The arrays by input name. A file that was given no name feeds the inputs that are left."""
    feeds: dict[str, Array] = {}
    for name, path in job.items():
        wanted = [p for p in ports if p.name == name or (name is None and p.name not in job)]
        with blame(path):
            if not wanted:
                raise ValueError("the model has no input left for it")
            feeds |= _read(path, wanted, images)
    if missing := [port.name for port in ports if port.name not in feeds]:
        raise ValueError(f"nothing feeds the input {missing[0]!r}: give {missing[0]}=FILE")
    for port in ports:
        if port.shape and feeds[port.name].ndim == len(port.shape) - 1:
            feeds[port.name] = feeds[port.name][None]  # A sample without its batch axis.
    return feeds


@contextmanager
def blame(path: Path) -> Iterator[None]:
    """Put a file's name in front of a mistake's message."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"{error.filename or path}: {error.strerror or error}") from error
    except MISTAKES as error:
        raise ValueError(f"{path}: {str(error) or type(error).__name__}") from error


def _split(argument: str, names: Sequence[str]) -> tuple[str | None, Path]:
    if "=" not in argument or os.path.lexists(argument):
        return None, Path(argument)
    for name in sorted(names, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, Path(argument.removeprefix(f"{name}=")).expanduser()
    raise ValueError(f"{argument!r} is not a file, and the model's inputs are {', '.join(names)}")


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise ValueError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    files = [entry for entry in entries if entry.suffix.lower() in SUFFIXES and entry.is_file()]
    if not files:
        raise ValueError(f"{path} holds no images, .npy or .npz files")
    if others := sorted(set(entries) - set(files)):
        more = f" and {len(others) - 1} more" if others[1:] else ""
        complain(f"skipping {others[0]}{more}: not an image, .npy or .npz file")
    return files


def _read(path: Path, ports: Sequence[Port], images: Preprocessing) -> dict[str, Array]:
    if path.suffix.lower() not in (".npy", ".npz"):
        return {ports[0].name: images.read(path, ports[0])}
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {ports[0].name: loaded}
            names = loaded.files
            if len(names) == 1 and not any(port.name in names for port in ports):
                return {ports[0].name: np.asarray(loaded[names[0]])}
            arrays = {p.name: np.asarray(loaded[p.name]) for p in ports if p.name in names}
        # NumPy's own message would advise loading pickles.
        except (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error):
            raise ValueError("damaged, pickled or not a NumPy file") from None
    if not arrays:
        raise ValueError(f"it holds {names}, but the model takes {[port.name for port in ports]}")
    return arrays
