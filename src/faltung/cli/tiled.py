"""`faltung run --tile`: one image of any size, from a file to a file."""

from __future__ import annotations

import contextlib
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer

from faltung.cli import results
from faltung.cli.images import Preprocessing
from faltung.cli.inputs import blame, read_job
from faltung.cli.output import print_json, progress
from faltung.files import write_whole
from faltung.graph.model import Port
from faltung.network import Network
from faltung.tiling import plan_tiling
from faltung.tiling.plan import Output, Tiling


def _open(path: Path, port: Port, images: Preprocessing) -> Any:
    """The image. Zarr and .npy files are read only as they are sliced."""
    if (suffix := path.suffix.lower()) == ".zarr":
        import zarr

        with blame(path):
            return zarr.open_array(path, mode="r")
    if suffix == ".npy":
        with blame(path):
            x = np.lib.format.open_memmap(path, "r")
        return x[None] if port.shape and x.ndim == len(port.shape) - 1 else x
    if port.shape and len(port.shape) >= 3:  # The picture is not resized to the declared size.
        sides = (-3, -2) if images.channels_last(port) else (-2, -1)
        free = (None if a in sides else size for a, size in enumerate(port.shape, -len(port.shape)))
        port = port._replace(shape=tuple(free))
    return read_job({None: path}, [port], images)[port.name]


@contextlib.contextmanager
def _new_zarr(path: Path, output: Output) -> Iterator[Any]:
    """An array that takes its name only once it is complete."""
    import zarr

    if path.exists():
        raise ValueError(f"{path} exists, and a folder will not be overwritten")
    chunks = list(output.shape)
    for axis, cuts in zip(output.axes, output.cuts, strict=True):
        chunks[axis] = min(cuts[0].placed.stop, 512)
    unfinished = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield zarr.create_array(
            unfinished, shape=output.shape, dtype=output.dtype, chunks=tuple(chunks)
        )
        unfinished.rename(path)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def run_tiled(
    network: Network,
    source: Path,
    target: Path,
    tile: Sequence[int],
    tensor: str,
    images: Preprocessing,
    limits: tuple[float, ...] | None,
    *,
    as_json: bool,
) -> None:
    """Write one tensor. Only an image file or .npz as the source or target has to fit in memory."""
    port, size = network.inputs[0], (tile[0], tile[-1])
    image = _open(source, port, images)
    tiling = plan_tiling(network.graph, image.shape, size, [tensor])
    (output,), start = tiling.outputs, time.perf_counter()
    target.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        out: Any = None
        if target.suffix.lower() == ".zarr":
            out = stack.enter_context(_new_zarr(target, output))
        elif target.suffix.lower() == ".npy":
            name = stack.enter_context(write_whole(target)).name
            out = np.lib.format.open_memmap(name, "w+", output.dtype, output.shape)
        with blame(source), progress("Running tiles", tiling.count) as step:
            y = network.run_tiled(image, size, out, outputs=tensor, progress=lambda *_: step())
        if out is None:
            picture = partial(images.picture, port=port, limits=limits)
            results.write({tensor: y}, {tensor: target}, picture)
        del y, out  # A mapped file cannot be renamed on Windows.
    _show(tiling, source, target, time.perf_counter() - start, as_json=as_json)


def _show(tiling: Tiling, source: Path, target: Path, seconds: float, *, as_json: bool) -> None:
    (output,) = tiling.outputs
    if as_json:
        result = {"name": output.name, "shape": output.shape, "dtype": str(output.dtype)}
        run = {
            "input": str(source),
            "seconds": seconds,
            "outputs": [result | {"file": str(target)}],
        }
        print_json({"runs": [run], "failures": [], "windows": tiling.count, "window": tiling.size})
    else:
        shape, window = ("x".join(map(str, sizes)) for sizes in (output.shape, tiling.size))
        typer.echo(
            f"Wrote {shape} to {typer.format_filename(target)} in {seconds:.1f} s; "
            f"windows: {tiling.count} of {window}"
        )
