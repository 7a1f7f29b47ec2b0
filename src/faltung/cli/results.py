"""Choose where a network's outputs go, and write them."""

from __future__ import annotations

import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from faltung.cli.images import FORMATS, Array
from faltung.cli.inputs import SUFFIXES
from faltung.files import write_whole

Targets = dict[str, Path]
"""The file for each output of one run. Only an .npz file is shared."""


def choose_targets(
    destination: str, form: str | None, sources: Sequence[Path], outputs: Sequence[str]
) -> list[Targets]:
    """Name the files for each source, given a file's or folder's name. No two get the same."""
    path = Path(destination)
    suffix = f".{form.lower().lstrip('.')}" if form else None
    if suffix and suffix not in SUFFIXES:
        raise ValueError(f"--format takes one of {', '.join(s[1:] for s in SUFFIXES)}")
    if path.suffix and not (path.is_dir() or destination.endswith(("/", "\\"))):
        if path.suffix.lower() not in SUFFIXES:
            raise ValueError(f"cannot write {path.suffix} files; end a new folder's name with /")
        if suffix not in (None, path.suffix.lower()):
            raise ValueError(f"--format {form} contradicts the name {path}")
        if len(sources) > 1:
            raise ValueError(f"{len(sources)} runs cannot all go into {path}: name a folder")
        files = [path]
    else:
        if any(path.resolve() == source.parent.resolve() for source in sources[1:]):
            raise ValueError(f"{path} holds the inputs: write to another folder")
        suffix = suffix or (".npy" if len(outputs) == 1 else ".npz")
        stems = Counter(source.stem.casefold() for source in sources)
        files = [
            path / f"{s.stem if stems[s.stem.casefold()] == 1 else s.name}{suffix}" for s in sources
        ]

    # An output's name comes from the model, so it must not be able to lead to another folder.
    tags = [re.sub(r"[^\w-]+", "_", name)[:64] for name in outputs]
    if len({tag.casefold() for tag in tags}) < len(tags):
        tags = [f"{index}.{tag}" for index, tag in enumerate(tags)]
    targets = [
        dict.fromkeys(outputs, file)
        if len(outputs) == 1 or file.suffix.lower() == ".npz"
        else {n: file.with_stem(f"{file.stem}.{t}") for n, t in zip(outputs, tags, strict=True)}
        for file in files
    ]
    uses = Counter(str(file).casefold() for run in targets for file in set(run.values()))
    if clashes := [name for name, count in uses.items() if count > 1]:
        raise ValueError(f"two inputs of the same name would both be written to {clashes[0]}")
    return targets


def protect(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Refuse to write over an input, under whatever name or link."""

    def identity(path: Path) -> tuple[int, int]:
        return (status := path.stat()).st_dev, status.st_ino

    read = set(map(identity, inputs))
    for path in outputs:
        if path.exists() and identity(path) in read:
            raise ValueError(f"{path} is an input, and will not be overwritten")


def write(
    outputs: Mapping[str, Array], targets: Targets, picture: Callable[[Array], Image.Image]
) -> None:
    """Write each file whole or not at all, in the format that its suffix names."""
    for path in dict.fromkeys(targets.values()):
        # Strings come as objects, which NumPy could only pickle.
        arrays = {
            name: y.astype(str) if y.dtype == object else y
            for name, y in outputs.items()
            if targets[name] == path
        }
        first, suffix = next(iter(arrays.values())), path.suffix.lower()
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_whole(path) as file:
            if suffix == ".npy":
                np.save(file, first, allow_pickle=False)
            elif suffix == ".npz":
                # np.savez takes names as keywords, so it cannot store one called "file".
                with zipfile.ZipFile(file, "w") as archive:
                    for name, y in arrays.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, y, allow_pickle=False)
            else:
                picture(first).save(file, FORMATS[suffix], quality=95)
