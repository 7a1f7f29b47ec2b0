"""Plans: dispatches with their memory, which run in one submission."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu

from faltung.cpu.views import Buffer, View
from faltung.graph.constants import Array
from faltung.regions import round_up
from faltung.runtime.arena import assign_offsets
from faltung.webgpu.device import ALIGNMENT_BYTES, READBACK, STORAGE, VECTOR_BYTES, Device, Memory
from faltung.webgpu.shader import FLOAT, Dispatch


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def upload(device: Device, array: Array, memory: Memory, offset_bytes: int = 0) -> None:
    """Queue a copy of an array, as float32 in row-major order."""
    data = np.ascontiguousarray(array, FLOAT).reshape(-1).view(np.uint8)
    with device.working():
        for page, start, part in memory.spans(offset_bytes, data.size):
            device.gpu.queue.write_buffer(page, start, data[part])


def _buffer(view: View) -> Buffer:
    assert isinstance(view.storage, Buffer)
    return view.storage


class Plan:
    """Runs of dispatches between dense `inputs` and `outputs`, which lie in the arena too."""

    def __init__(
        self,
        device: Device,
        pieces: Sequence[Sequence[Dispatch]],
        inputs: Sequence[View] = (),
        outputs: Sequence[View] = (),
    ) -> None:
        self._device, self._inputs, self._outputs = device, inputs, outputs
        self.dispatches = [dispatch for piece in pieces for dispatch in piece]
        stops = np.cumsum([len(piece) for piece in pieces])
        self._pieces = [range(stop - len(p), stop) for p, stop in zip(pieces, stops, strict=True)]
        self._places, self.block_bytes = self._arrange()
        self._generation = -1
        self._commands: list[tuple[Any, Any, tuple[int, int]]] = []

    def _arrange(self) -> tuple[dict[Buffer, tuple[int, int]], list[int]]:
        """Each tensor's block and offset, and the blocks' sizes. Only large tensors cross pages."""
        uses = [
            list(map(_buffer, self._inputs)),
            *[[buffer for buffer, _ in dispatch.bindings] for dispatch in self.dispatches],
            list(map(_buffer, self._outputs)),
        ]
        left: dict[Buffer, tuple[int, int, int]] = {}
        for now, buffers in enumerate(uses):
            for buffer in buffers:
                if not isinstance(buffer, Memory):
                    size = round_up(max(buffer.nbytes, 1), VECTOR_BYTES)
                    left[buffer] = size, left.get(buffer, (0, now))[1], now
        places: dict[Buffer, tuple[int, int]] = {}
        sizes: list[int] = []
        while left:
            sizes.append(0)
            for buffer, offset in assign_offsets(left, ALIGNMENT_BYTES)[0].items():
                if (end := offset + left[buffer][0]) <= self._device.page_bytes or not offset:
                    places[buffer], sizes[-1] = (len(sizes) - 1, offset), max(sizes[-1], end)
                    del left[buffer]
        return places, sizes

    def _bind(self, blocks: Sequence[Memory]) -> None:
        device, commands = self._device, []
        for dispatch in self.dispatches:
            numbers = device.gpu.create_buffer_with_data(
                data=dispatch.uniforms, usage=wgpu.BufferUsage.UNIFORM
            )
            resources = [{"buffer": numbers}]
            for buffer, page in dispatch.bindings:
                memory, offset = self._place(buffer, blocks)
                size = round_up(buffer.nbytes, VECTOR_BYTES) - page * device.page_bytes
                size = min(size, device.page_bytes)
                resources.append({"buffer": memory.pages[page], "offset": offset, "size": size})
            pipeline, layout = device.pipeline(dispatch.source, dispatch.writable)
            entries = [{"binding": i, "resource": each} for i, each in enumerate(resources)]
            group = device.gpu.create_bind_group(layout=layout, entries=entries)
            commands.append((pipeline, group, dispatch.groups))
        self._commands, self._generation = commands, device.generation

    def _place(self, buffer: Buffer, blocks: Sequence[Memory]) -> tuple[Memory, int]:
        if isinstance(buffer, Memory):
            return buffer, 0
        block, offset = self._places[buffer]
        return blocks[block], offset

    def _begin(self, arrays: Sequence[Array]) -> tuple[Any, list[Memory]]:
        """Send the inputs, and give an encoder and the arena's blocks."""
        device = self._device
        # On a lost device this raises, where a submission would abort the process.
        device.gpu.create_buffer(size=VECTOR_BYTES, usage=READBACK).destroy()
        blocks = device.shared(self.block_bytes, STORAGE)
        if self._generation != device.generation:
            self._bind(blocks)
        for view, array in zip(self._inputs, arrays, strict=False):
            ordered = array.transpose(memory_order(view.strides))
            upload(device, ordered, *self._place(_buffer(view), blocks))
        return device.gpu.create_command_encoder(), blocks

    def _encode(self, encoder: Any, numbers: Sequence[int], **options: Any) -> None:
        compute = encoder.begin_compute_pass(**options)
        for number in numbers:
            pipeline, group, groups = self._commands[number]
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(*groups)
        compute.end()

    def run(self, arrays: Sequence[Array] = (), results: Sequence[Array] = ()) -> None:
        """Fill `results` from `arrays`. They may have any strides and real types, and overlap."""
        device = self._device
        with device.working():
            buffers = list(map(_buffer, self._outputs))
            copies = device.shared([buffer.nbytes for buffer in buffers], READBACK)
            encoder, blocks = self._begin(arrays)
            self._encode(encoder, range(len(self._commands)))
            for buffer, copy in zip(buffers, copies, strict=True):
                memory, offset = self._place(buffer, blocks)
                spans = memory.spans(offset, buffer.nbytes)
                for (page, start, part), target in zip(spans, copy.pages, strict=False):
                    encoder.copy_buffer_to_buffer(page, start, target, 0, part.stop - part.start)
            device.gpu.queue.submit([encoder.finish()])
            for view, copy, result in zip(self._outputs, copies, results, strict=True):
                _download(copy, result.transpose(memory_order(view.strides)))

    def time(self, arrays: Sequence[Array] = (), repeats: int = 1) -> list[float]:
        """The seconds of each piece with its data resident, as the mean of some repeats in a row.

        They come from the device's timestamps if it has them, and otherwise from the host's clock.
        Without `arrays`, the inputs are whatever the arena holds.
        """
        device, seconds = self._device, []
        with device.working():
            self._begin(arrays)
            stamps = device.gpu.create_buffer(
                size=VECTOR_BYTES, usage=wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
            )
            for piece in self._pieces:
                encoder = device.gpu.create_command_encoder()
                if device.info["timestamps"]:
                    queries = device.gpu.create_query_set(type="timestamp", count=2)
                    writes = {"beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
                    options = {"timestamp_writes": {"query_set": queries, **writes}}
                    self._encode(encoder, [*piece] * repeats, **options)
                    encoder.resolve_query_set(queries, 0, 2, stamps, 0)
                else:
                    self._encode(encoder, [*piece] * repeats)
                commands = encoder.finish()
                device.gpu.queue.read_buffer(stamps)  # Waits for all earlier work.
                start = time.perf_counter()
                device.gpu.queue.submit([commands])
                first, last = np.frombuffer(device.gpu.queue.read_buffer(stamps), np.int64)
                taken = time.perf_counter() - start
                if device.info["timestamps"]:
                    taken = float(last - first) * device.tick_seconds
                seconds.append(taken / repeats)
        return seconds


def _download(copy: Memory, result: Array) -> None:
    direct = result.flags.c_contiguous and result.dtype == FLOAT
    dense = result if direct else np.empty(result.shape, FLOAT)
    data = dense.reshape(-1).view(np.uint8)
    for page, _, part in copy.spans(0, data.size):
        size = part.stop - part.start
        try:
            # Plain READ would first make an empty submission of its own.
            page.map_sync("READ_NOSYNC", 0, size)
            data[part] = page.read_mapped(0, size, copy=False)
        finally:
            if page.map_state != "unmapped":
                page.unmap()
    if not direct:
        with np.errstate(all="ignore"):  # Rounding to float16 overflows without a warning.
            result[...] = dense
