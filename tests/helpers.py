"""Data, oracles and comparisons that the convolution tests share. Arrays are NCHW and OIHW."""

import ctypes
import mmap
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from faltung import conv2d_grad_input, conv2d_grad_weight, reference
from faltung.conv.geometry import Geometry
from faltung.cpu import bands, machine

EXACT = ("direct", "im2col")
TILES = ("winograd2", "winograd4", "winograd6")
# The largest error over the largest output that is promised for ordinary data.
BOUNDS = {"float32": 3e-5, "float64": 1e-12}


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def small_integers(*shape, seed=0, dtype=np.float32):
    """Data whose sums are exact in any order, so that no indexing fault hides in a tolerance."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def random_bytes(*shape, seed=0, dtype=np.uint8):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8).view(dtype)


def stored_as(array, order, axes="NCHW"):
    """The same array, with its memory in another order of the axes."""
    forward = [axes.index(letter) for letter in order]
    return np.ascontiguousarray(array.transpose(forward)).transpose(np.argsort(forward))


def _in_nchw(operation, workload, x, w, bias, residual=None, **epilogue):
    x, w, residual = (a if a is None else a.transpose(0, 2, 3, 1) for a in (x, w, residual))
    return operation(workload, x, w, bias, residual=residual, **epilogue).transpose(0, 3, 1, 2)


def expected(x, w, bias=None, *, stride=1, padding=0, dilation=1, groups=1, **epilogue):
    """What the NumPy reference gives for the arguments of `conv2d`."""
    workload = _workload(x, w, stride, padding, dilation, groups)
    return _in_nchw(reference.conv2d, workload, x, w, bias, **epilogue)


def expected_sums(x, w, *, x_zero_point=0, w_zero_point=0, **options):
    """The int64 result for the arguments of `conv2d_int8`. Float64 holds every sum exactly."""
    w = w - np.asarray(w_zero_point, np.float64).reshape(-1, 1, 1, 1)
    return expected(x - float(x_zero_point), w, **options).astype(np.int64)


def expected_transposed(
    x, w, bias=None, *, stride=1, padding=0, output_padding=(0, 0), dilation=1, groups=1, **epilogue
):
    """What the NumPy reference gives for the arguments of `conv_transpose2d`."""
    geometry = Geometry.parse(stride, padding, dilation, groups, "NCHW", "OIHW")
    workload = geometry.transposed_workload(x.shape, w.shape, output_padding)
    return _in_nchw(reference.conv_transpose2d, workload, x, w, bias, **epilogue)


def _workload(x, w, stride=1, padding=0, dilation=1, groups=1):
    geometry = Geometry.parse(stride, padding, dilation, groups, "NCHW", "OIHW")
    return geometry.workload(x.shape, w.shape)


def gradient_arrays(x_shape, outputs, kernel=3, make=small_integers, **options):
    """x, w and dy for a layer with a square kernel."""
    x, w = make(*x_shape), make(outputs, x_shape[1] // options.get("groups", 1), kernel, kernel)
    return x, w, make(len(x), outputs, *_workload(x, w, **options).output_shape[1:3], seed=1)


def gradients(x, w, dy, **options):
    return conv2d_grad_input(dy, w, x.shape, **options), conv2d_grad_weight(
        x, dy, w.shape, **options
    )


def expected_gradients(x, w, dy, of="xw", **options):
    """What the NumPy reference gives for the gradients of x, of w, or of both."""
    workload = _workload(x, w, **options)
    x, w, dy = (a.transpose(0, 2, 3, 1) for a in (x, w, dy))
    rules = {"x": (reference.conv_transpose2d, dy, w), "w": (reference.conv2d_grad_weight, x, dy)}
    return [rule(workload, a, b).transpose(0, 3, 1, 2) for rule, a, b in map(rules.get, of)]


def assert_close(actual, wanted, bound=None):
    """The largest difference is within `bound` of the largest wanted value. NaN never passes."""
    assert actual.shape == wanted.shape
    bound = BOUNDS[actual.dtype.name] if bound is None else bound
    error, largest = np.abs(actual - wanted).max(), np.abs(wanted).max()
    assert error <= bound * largest, f"off by {error:.3g}, where the largest is {largest:.3g}"


def assert_right(actual, wanted, algorithm):
    """For small integer data: equal if the algorithm only multiplies and adds, else close."""
    if algorithm in EXACT:
        np.testing.assert_array_equal(actual, wanted)
    assert_close(actual, wanted)


def fact(explanation, label):
    """One line of `explain`."""
    return next(s for s in explanation.splitlines() if s.startswith(label))[len(label) :].strip()


def beside_guard_page(array, side):
    """A contiguous copy whose "start" or "end" touches a page that cannot be read or written."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in 0, page + inner:
        guard = ctypes.c_void_p(block.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + inner - array.nbytes
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_script(source, timeout=120):
    """Run code that might crash or hang in a process of its own, with these helpers at hand."""
    prelude = "import numpy as np\nimport faltung as fl\nfrom helpers import *\n"
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", prelude + textwrap.dedent(source)],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, f"{done.stdout[-500:]}\n{done.stderr}"


def set_band_cache(monkeypatch, size_bytes):
    """Plan bands for a second cache of this size. Schedules, which are cached, keep theirs."""
    caches = machine.caches()._replace(l2=size_bytes)
    monkeypatch.setattr(bands, "machine", SimpleNamespace(caches=lambda: caches))
