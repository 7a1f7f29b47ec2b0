"""Says how to install an optional dependency that is missing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

# Each extra, with the modules that the package imports from it.
MODULES = {
    "torch": ("torch",),
    "webgpu": ("wgpu",),
    "tiling": ("dask", "zarr"),
    "bench": (
        *("MNN", "cv2", "huggingface_hub", "matplotlib", "ncnn", "onnxruntime", "pnnx", "psutil"),
        *("rapidocr_onnxruntime", "safetensors", "skimage"),
    ),
}


def advice(module: str) -> str | None:
    """A sentence with the command that installs a module, if that is an optional one."""
    if module == "openvino":  # No extra has it, since it depends on a package that reports usage.
        return "Run `pip install --no-deps openvino`."
    for extra, modules in MODULES.items():
        if module in modules:
            return f'Run `pip install ".[{extra}]"` in a clone of Faltung.'
    return None


def explain(error: ModuleNotFoundError) -> str:
    """What is missing, and how to get it."""
    module = str(error.name).partition(".")[0]
    return f"this needs the module {module}, which is not installed. {advice(module) or ''}".strip()


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """An import in this block that lacks an optional module says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if advice(str(error.name)) is None:
            raise
        raise ModuleNotFoundError(explain(error), name=error.name) from None
