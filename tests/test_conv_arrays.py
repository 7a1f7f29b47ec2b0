import itertools
import sys

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_right, expected, run_script, small_integers, stored_as
from numpy.testing import assert_array_equal

import faltung as fl

# An algorithm and the groups that send 9 channels through each family of kernels.
FAMILIES = [("direct", 1), ("im2col", 1), ("winograd4", 1), ("direct", 9)]


def unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", np.uint8)])
    records["value"] = array
    return records["value"]


def spread(array):
    """Every second element along each axis, among NaN."""
    view = np.full(2 * np.array(array.shape), np.nan, array.dtype)[(np.s_[1::2],) * array.ndim]
    view[...] = array
    return view


WRITABLE = {
    "flipped": lambda a: np.flip(np.flip(a).copy()),
    "sliced": spread,
    "transposed": np.asfortranarray,
    "unaligned": unaligned,
    "odd strides": in_records,
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
}
VIEWS = {
    **WRITABLE,
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "broadcast rows": lambda a: np.broadcast_to(a[..., :1], a.shape),
    "broadcast channels": lambda a: np.broadcast_to(a[:, :1] if a.ndim > 1 else a[:1], a.shape),
}


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(("algorithm", "groups"), FAMILIES)
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_acts_as_a_clean_copy(algorithm, groups, view):
    shapes = (2, 9, 10, 11), (9, 9 // groups, 3, 3), (9,), (2, 9, 10, 11)
    arrays = x, w, bias, residual = [
        VIEWS[view](small_integers(*shape, seed=seed)) for seed, shape in enumerate(shapes)
    ]
    before, options = [array.copy() for array in arrays], {"padding": 1, "groups": groups}
    wanted = expected(x, w, bias, residual=residual, **options)
    y = fl.conv2d(x, w, bias, residual=residual, algorithm=algorithm, **options)
    assert_right(y, wanted, algorithm)
    assert y.dtype == np.float32
    out = WRITABLE.get(view, np.copy)(np.zeros_like(y))
    assert fl.Conv2d(w, bias, algorithm=algorithm, **options)(x, residual, out) is out
    assert_array_equal(out, y)
    for array, copy in zip(arrays, before, strict=True):
        assert_array_equal(array, copy)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_every_layout(order):
    x, w = small_integers(2, 5, 7, 9), small_integers(6, 5, 3, 2)
    residual = small_integers(2, 6, 5, 8)
    wanted = expected(x, w, residual=residual).transpose(order)
    layout = "".join("NCHW"[axis] for axis in order)
    weight_layout = "".join("OIHW"[axis] for axis in order[::-1])
    x, residual = x.transpose(order).copy(), residual.transpose(order).copy()
    w = w.transpose(order[::-1]).copy()
    options = {"layout": layout, "weight_layout": weight_layout, "algorithm": "direct"}
    for y in fl.conv2d(x, w, residual=residual, **options), fl.Conv2d(w, **options)(x, residual):
        assert_array_equal(y, wanted)
        assert y.flags.c_contiguous


def test_tensors_of_other_libraries_and_lists():
    x, w = small_integers(1, 5, 7, 9), small_integers(6, 5, 3, 3)
    wanted = expected(x, w)
    for wrap in torch.from_numpy, OnlyDLPack, memoryview:
        out = np.zeros(wanted.shape, np.float32)
        assert type(fl.conv2d(wrap(x), wrap(w), out=wrap(out), algorithm="direct")) is np.ndarray
        assert_array_equal(out, wanted)
    assert_array_equal(fl.conv2d(x.tolist(), w.tolist(), algorithm="direct"), wanted)


@pytest.mark.parametrize(
    ("types", "result"),
    [
        ("f2 f2 f2 f2", "f2"),
        ("f2 f4 f2 f2", "f4"),
        ("f4 f2 f2 f2", "f4"),
        ("f8 f4 f4 f4", "f8"),
        ("f4 f4 f8 f4", "f8"),
        ("f4 f4 f4 f8", "f8"),
        ("u1 f4 i2 f4", "f4"),
        ("? f4 f4 f4", "f4"),
        ("f4 i1 f4 f4", "f4"),
        ("i4 f4 f4 f4", "f8"),
    ],
)
def test_types_promote_as_in_numpy(types, result):
    shapes = (1, 5, 7, 9), (6, 5, 3, 3), (6,), (1, 6, 5, 7)
    x, w, bias, residual = (
        abs(small_integers(*shape)).astype(dtype)
        for shape, dtype in zip(shapes, types.split(), strict=True)
    )
    one_shot = fl.conv2d(x, w, bias, residual=residual, algorithm="direct")
    for y in one_shot, fl.Conv2d(w, bias, algorithm="direct")(x, residual):
        assert y.dtype == result
        assert_array_equal(y, expected(x, w, bias, residual=residual))


def test_float16_is_summed_in_float32():
    x, w = np.ones((1, 4100, 1, 1), np.float16), np.ones((1, 4100, 1, 1), np.float16)
    assert fl.conv2d(x, w).item() == 4100  # Adding ones in float16 stops at 2048.
    assert fl.conv2d(x * 100, w).item() == np.inf


def test_one_layer_serves_both_precisions():
    x, w = small_integers(1, 5, 7, 9, dtype=np.float64) / 7, small_integers(6, 5, 3, 3)
    conv = fl.Conv2d(w, algorithm="winograd4")
    for dtype in np.float32, np.float64, np.float32:
        y = conv(x.astype(dtype))
        assert y.dtype == dtype
        assert_close(y, expected(x, w))


@pytest.mark.parametrize("shift", [0, 1, -300])
@pytest.mark.parametrize("name", ["x", "w", "bias", "residual", "alpha"])
def test_out_may_overlap_any_input(name, shift):
    shape = 1, 9, 20, 20
    shapes = {"x": shape, "w": (9, 9, 3, 3), "bias": (9,), "residual": shape, "alpha": (9,)}
    arrays = {key: small_integers(*shapes[key], seed=seed) for seed, key in enumerate(shapes)}
    memory = small_integers(5000)
    out = memory[400 + shift :][: np.prod(shape)].reshape(shape)
    arrays[name] = memory[400:][: arrays[name].size].reshape(shapes[name])
    wanted = expected(**arrays, padding=1, activation="prelu")
    fl.conv2d(**arrays, padding=1, activation="prelu", algorithm="direct", out=out)
    assert_array_equal(out, wanted)


@pytest.mark.parametrize(("algorithm", "groups"), FAMILIES)
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_nothing_around_out_is_written(algorithm, groups, order):
    x, w = small_integers(2, 9, 10, 11), small_integers(9, 9 // groups, 3, 3)
    frame = stored_as(np.full((4, 14, 12, 13), 0.5, np.float32), order)
    out = frame[1:3, 2:11, 1:11, 1:12]
    fl.conv2d(stored_as(x, order), w, padding=1, groups=groups, algorithm=algorithm, out=out)
    assert_right(out, expected(x, w, padding=1, groups=groups), algorithm)
    out[...] = 0.5
    assert (frame == 0.5).all()


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_no_access_beyond_either_end_of_any_array(isa):
    run_script("""
        import itertools

        layers = [
            (9, 9, 1, 3, "direct"), (9, 9, 1, 1, "direct"), (3, 9, 1, 3, "direct"),
            (9, 9, 9, 3, "direct"), (9, 18, 9, 3, "direct"), (9, 9, 1, 3, "im2col"),
            (9, 9, 1, 3, "winograd4"),
        ]
        for layer, layout, side in itertools.product(layers, ["NCHW", "NHWC"], ["start", "end"]):
            print(layer, layout, side, flush=True)
            inputs, outputs, groups, kernel, algorithm = layer
            order = ["NCHW".index(letter) for letter in layout]
            arrays = {
                "x": small_integers(1, inputs, 7, 9),
                "w": small_integers(outputs, inputs // groups, kernel, kernel),
                "bias": small_integers(outputs),
                "alpha": small_integers(outputs, seed=1),
                "residual": small_integers(1, outputs, 7, 9, seed=1),
            }
            arrays["x"][0, :, -1, -1] = 9999  # So that Winograd's guard reads the raw arrays too.
            options = {"padding": "same", "groups": groups, "activation": "prelu"}
            wanted = expected(**arrays, **options).transpose(order)
            guarded = {
                name: beside_guard_page(a.transpose(order) if a.ndim == 4 else a, side)
                for name, a in {**arrays, "out": arrays["residual"]}.items()
            }
            layouts = {"layout": layout, "weight_layout": "".join("OIHW"[a] for a in order)}
            y = fl.conv2d(**guarded, **options, **layouts, algorithm=algorithm)
            assert_right(y, wanted, algorithm)
    """)
