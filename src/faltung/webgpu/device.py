"""The adapter, its memory and its compiled shaders. Only this file and `plan` call wgpu."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import wgpu
from wgpu.backends.wgpu_native._ffi import lib

from faltung.cpu.views import Buffer
from faltung.regions import round_up

# What the standard promises of every adapter. Unless it is told, wgpu asks for the adapter's own.
DEFAULT_LIMITS: Mapping[str, int] = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffer-binding-size": 64 << 10,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroups-per-dimension": 65535,
}
ALIGNMENT_BYTES = 256
VECTOR_BYTES = 16
STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
READBACK = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST

_KEPT_PIPELINES = 1024


class DeviceError(OSError):
    """There is no adapter, or the device has stopped working."""


def describe(adapter: Any) -> dict[str, Any]:
    """An adapter's name and back end, and whether it only emulates a GPU."""
    return {
        "name": adapter.info["device"],
        "driver": adapter.info["description"],
        "backend": adapter.info["backend_type"],
        "software": adapter.info["adapter_type"] == "CPU",
        "timestamps": "timestamp-query" in adapter.features,
    }


def adapters() -> list[dict[str, Any]]:
    """A description of every adapter."""
    return list(map(describe, wgpu.gpu.enumerate_adapters_sync()))


class Memory(Buffer):
    """Device memory of any size, in pages that each fit one binding."""

    def __init__(self, device: Device, nbytes: int, usage: int = STORAGE) -> None:
        super().__init__(0, round_up(max(nbytes, 1), VECTOR_BYTES))
        self._page_bytes = step = device.page_bytes
        sizes = (min(step, self.nbytes - start) for start in range(0, self.nbytes, step))
        with device.working():
            self.pages = [device.gpu.create_buffer(size=size, usage=usage) for size in sizes]

    def spans(self, offset_bytes: int, nbytes: int) -> Iterator[tuple[Any, int, slice]]:
        """For each part of a range: its page, its offset there, and its place in the range."""
        done = 0
        while done < nbytes:
            page, start = divmod(offset_bytes + done, self._page_bytes)
            count = min(nbytes - done, self._page_bytes - start)
            yield self.pages[page], start, slice(done, done + count)
            done += count


class Device:
    """A device with the standard's default limits, or lower ones. One thread uses it at a time."""

    def __init__(self, limits: Mapping[str, int] = DEFAULT_LIMITS) -> None:
        try:
            adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
            self.info = describe(adapter)
            features = ["timestamp-query"] * self.info["timestamps"]
            self.gpu = adapter.request_device_sync(
                required_features=features, required_limits=dict(limits)
            )
        except RuntimeError as error:
            raise DeviceError(
                f"device='webgpu' found no usable Vulkan, Metal or DirectX adapter: {error}"
            ) from error
        self.page_bytes = limits["max-storage-buffer-binding-size"]
        self.most_bindings = limits["max-storage-buffers-per-shader-stage"]
        self.most_groups = limits["max-compute-workgroups-per-dimension"]
        # The standard's timestamps are nanoseconds, but wgpu's are ticks, and it wraps no getter.
        self.tick_seconds = 1e-9 * lib.wgpuQueueGetTimestampPeriod(self.gpu.queue._internal)
        self.pipeline = functools.lru_cache(_KEPT_PIPELINES)(self._compile)
        self.generation = 0
        self._shared: dict[tuple[int, int], Memory] = {}
        self._lock, self._process = threading.RLock(), os.getpid()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Hold the device, and turn wgpu's failures into a MemoryError or a `DeviceError`."""
        if os.getpid() != self._process:
            raise DeviceError("a WebGPU device does not survive a fork: use the 'spawn' method")
        with self._lock:
            try:
                yield
            except (wgpu.GPUError, RuntimeError) as error:
                reason = " ".join(str(error).split())
                if isinstance(error, MemoryError) or "memory" in reason.lower():
                    raise MemoryError(f"{self.info['name']} is out of memory: {reason}") from error
                raise DeviceError(f"{self.info['name']} failed or was lost: {reason}") from error

    def shared(self, sizes: Sequence[int], usage: int) -> list[Memory]:
        """Blocks of at least these sizes, which all plans share. Growth starts a `generation`."""
        for index, size in enumerate(sizes):
            old = self._shared.get((usage, index))
            if old is None or old.nbytes < size:
                self.generation += 1
                for page in self._shared.pop((usage, index)).pages if old else ():
                    page.destroy()
                self._shared[usage, index] = Memory(self, size, usage)
        return [self._shared[usage, index] for index in range(len(sizes))]

    def _compile(self, source: str, writable: tuple[bool, ...]) -> tuple[Any, Any]:
        """A pipeline and its layout: the uniforms, then the storage buffers."""
        kinds = ["uniform", *["storage" if each else "read-only-storage" for each in writable]]
        layout = self.gpu.create_bind_group_layout(
            entries=[
                {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for i, kind in enumerate(kinds)
            ]
        )
        pipeline = self.gpu.create_compute_pipeline(
            layout=self.gpu.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.gpu.create_shader_module(code=source), "entry_point": "main"},
        )
        return pipeline, layout


_opened: list[Device] = []
_opening = threading.Lock()


def default_device() -> Device:
    """The process's device, on the most powerful adapter."""
    if not _opened:
        with _opening:
            _opened[:] = _opened or [Device()]
    return _opened[0]
