"""Seeded damage to valid files of our own making, and what Faltung must do with the result."""

import faulthandler
import json
import random
import re
import resource
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
from helpers import normal
from network_helpers import classifier, make

import faltung as fl
from faltung.cpu import machine
from faltung.cpu.convolution.base import describe_cpu
from faltung.cpu.jit.target import host
from faltung.formats.caffe import schema
from faltung.notation import parse_workload
from faltung.schedule import tuned
from faltung.schedule.nearby import tunable

MEMORY_BYTES = 64 << 20
SECONDS_A_CASE = 30
INTEGERS = 0, 1, 2, 3, 4, 5, 9, -1, -2, -9, 255, 2**31 - 1, 2**31, -(2**31), 2**62, 2**63 - 1
FLOATS = 0.0, -1.0, 0.5, 1e-40, 3e38, float("inf"), float("nan")
X = normal(1, 3, 8, 8)

WINDOWS = """g (float[N, 3, H, W] x) => (float[N, 4, ?, ?] y) {
    p = Pad<mode = "reflect">(x, pads)
    a = Conv<kernel_shape = [3, 3], strides = [1, 1], dilations = [1, 1], group = 1>(p, w, b)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [0, 0, 1, 1], ceil_mode = 1>(a)
    d = ConvTranspose<strides = [2, 2], output_padding = [0, 0], pads = [0, 0, 0, 0]>(c, up)
    e = AveragePool<kernel_shape = [3, 3], count_include_pad = 1, auto_pad = "SAME_UPPER">(d)
    f = LRN<size = 3, alpha = 0.1>(e)
    y = Resize<mode = "linear">(f, , scales)
}"""
MOVES = """g (float[1, 3, 8, 8] x) => (float[1, 8, ?] y) {
    a = SpaceToDepth<blocksize = 2>(x)
    b, c = Split<axis = 1>(a, parts)
    d = Concat<axis = 1>(c, b)
    e = Slice(d, starts, ends, axes, steps)
    f = Transpose<perm = [0, 2, 3, 1]>(e)
    g = ReduceMean<axes = [1], keepdims = 0>(f)
    h = Gather<axis = 2>(g, picks)
    i = Tile(h, repeats)
    j = Reshape(i, shape)
    k = LayerNormalization<axis = -1, epsilon = 0.001>(j, gain)
    l = MatMul(k, m)
    y = Softmax<axis = 2>(l)
}"""
BYTES = """g (float[1, 3, 8, 8] x) => (float[1, 4, 8, 8] y, int32[1, 4, 6, 6] sums) {
    q = QuantizeLinear(x, scale, zero)
    a = DequantizeLinear(q, scale, zero)
    w = DequantizeLinear<axis = 0>(codes, scales, zeros)
    b = Conv<pads = [1, 1, 1, 1]>(a, w)
    c = QuantizeLinear(b, scale, zero)
    y = DequantizeLinear(c, scale, zero)
    sums = ConvInteger<group = 1>(q, codes, zero)
}"""
FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.5 }'
PROTOTXT = f"""input: "x" input_shape {{ dim: 1 dim: 3 dim: 8 dim: 8 }}
layer {{ name: "a" type: "Convolution" bottom: "x" top: "a" convolution_param {{
  num_output: 4 kernel_size: 3 pad: 1 stride: 1 dilation: 1 group: 1 {FILLERS} }} }}
layer {{ name: "n" type: "BatchNorm" bottom: "a" top: "a" batch_norm_param {{ eps: 0.5 }} }}
layer {{ name: "s" type: "Scale" bottom: "a" top: "a" scale_param {{ axis: 1 num_axes: 1 }} }}
layer {{ name: "p" type: "Pooling" bottom: "a" top: "p"
  pooling_param {{ pool: AVE kernel_size: 3 stride: 2 pad: 1 }} }}
layer {{ name: "d" type: "Deconvolution" bottom: "p" top: "d"
  convolution_param {{ num_output: 4 kernel_size: 2 stride: 2 {FILLERS} }} }}
layer {{ name: "c" type: "Crop" bottom: "d" bottom: "a" top: "c"
  crop_param {{ axis: 2 offset: 1 }} }}
layer {{ name: "l" type: "LRN" bottom: "c" top: "l" lrn_param {{ local_size: 3 beta: 0.75 }} }}
layer {{ name: "t" type: "Slice" bottom: "l" top: "t" top: "u"
  slice_param {{ axis: 1 slice_point: 2 }} }}
layer {{ name: "e" type: "Eltwise" bottom: "t" bottom: "u" top: "e"
  eltwise_param {{ operation: SUM coeff: 1 coeff: -1 }} }}
layer {{ name: "r" type: "Reshape" bottom: "e" top: "r"
  reshape_param {{ shape {{ dim: 0 dim: -1 }} axis: 0 }} }}
layer {{ name: "f" type: "InnerProduct" bottom: "r" top: "f"
  inner_product_param {{ num_output: 5 axis: 1 {FILLERS} }} }}
layer {{ name: "y" type: "Softmax" bottom: "f" top: "y" softmax_param {{ axis: 1 }} }}
"""


def onnx_models():
    windows = {"pads": [0, 0, 1, 1] * 2, "scales": np.float32([1, 1, 2, 1.5]), "b": normal(4)}
    moves = {"parts": [4, 8], "starts": [0], "ends": [12], "axes": [1], "steps": [2]}
    moves |= {"picks": [0, 5, 2, 1], "repeats": [1, 2, 1], "shape": [1, 8, -1]}
    quantized = {"scale": np.float32(0.1), "zero": np.uint8(128), "zeros": np.zeros(4, np.int8)}
    codes = np.int8(20 * normal(4, 3, 3, 3))
    return [
        classifier(),
        make(WINDOWS, w=normal(4, 3, 3, 3), up=normal(4, 4, 2, 2), **windows),
        make(MOVES, gain=normal(4), m=normal(4, 5), **moves),
        make(BYTES, codes=codes, scales=np.full(4, 0.01, np.float32), **quantized),
    ]


def damage_bytes(rng, data):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(6):
        case 0:
            del data[at : at + rng.choice([1, 4, len(data)])]
        case 1:
            data[at:at] = rng.randbytes(rng.randint(1, 4))
        case _:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def fields(message):
    """Every field that is set, at any depth, with the message that holds it."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if hasattr(value, "append") else [value]:
                yield from fields(inner)


def damage_field(rng, root):
    """Drop, repeat or change one field. Numbers are the likeliest to go, as they reach kernels."""
    found = list(fields(root))
    chances = [1 if f.message_type or f.type == f.TYPE_STRING else 4 for _, f in found]
    ((message, field),) = rng.choices(found, chances)
    value = getattr(message, field.name)
    if field.name == "raw_data" and rng.random() < 0.8:
        array = onnx.numpy_helper.to_array(message).copy()
        choices = FLOATS if array.dtype.kind == "f" else INTEGERS
        array.flat[rng.randrange(array.size)] = np.array(rng.choice(choices)).astype(array.dtype)
        other = array.astype(rng.choice(["f2", "f4", "f8", "u1", "i1", "i4", "i8", "?"]))
        array = rng.choice([array] * 4 + [other, array[None], array.ravel()[1:], array.ravel()[:0]])
        message.CopyFrom(onnx.numpy_helper.from_array(array, message.name))
        return
    listed = hasattr(value, "append")
    at = rng.randrange(len(value)) if listed else None
    old = value[at] if listed else value
    if field.message_type or rng.random() < 0.2:
        if not listed:
            message.ClearField(field.name)
        elif rng.random() < 0.5:
            del value[at]
        else:
            value.append(old)
        return
    if isinstance(old, str):
        peers = [getattr(m, f.name) for m, f in found if f is field]
        new = rng.choice(["", *(n for p in peers for n in (p if listed else [p]))])
    elif isinstance(old, bytes):
        new = damage_bytes(rng, old)
    else:
        small = field.enum_type or field.type == field.TYPE_INT32
        new = rng.choice(FLOATS if isinstance(old, float) else range(15) if small else INTEGERS)
    if listed:
        value[at] = new
    else:
        setattr(message, field.name, new)


def damage_text(rng, text, replacements):
    """Change one number or word, for another of the text's own or one of `replacements`."""
    tokens = list(re.finditer(r'-?[0-9.]+|"[^"]*"|\w+', text))
    numbers = [token for token in tokens if token[0][-1].isdigit()]
    token = rng.choice(numbers if rng.random() < 0.7 else tokens)
    new = rng.choice(replacements) if rng.random() < 0.8 else rng.choice(tokens)[0]
    return f"{text[: token.start()]}{new}{text[token.end() :]}".encode()


def use(*arguments, **options):
    """Whether a model ran. Only the documented errors may stop it."""
    try:
        net = fl.load(*arguments, threads=1, **options)
        net.run({port.name: X for port in net.inputs})
    except (fl.ModelError, fl.ShapeError, MemoryError, TypeError, ValueError) as error:
        # The last two are for a network's inputs, and no accident deep inside may pass for one.
        place = Path(traceback.extract_tb(error.__traceback__)[-1].filename).name
        is_own = isinstance(error, fl.ModelError | fl.ShapeError | MemoryError)
        if not str(error) or not (is_own or place == "feeds.py"):
            raise
        return False
    return True


def onnx_case(rng, _):
    model = rng.choice(onnx_models())
    if rng.random() < 0.25:
        return use(damage_bytes(rng, model.SerializeToString()))
    damage_field(rng, model)
    return use(model.SerializeToString())


def prototxt_case(rng, folder):
    text = damage_text(rng, PROTOTXT, (*INTEGERS, *FLOATS))
    (path := folder / "a.prototxt").write_bytes(
        damage_bytes(rng, PROTOTXT.encode()) if rng.random() < 0.25 else text
    )
    return use(path, seed=0)


def caffemodel_case(rng, folder):
    (path := folder / "a.prototxt").write_text(PROTOTXT)
    net = schema.caffemodel()()
    blobs = {"a": [(4, 3, 3, 3), (4,)], "n": [(4,), (4,), (1,)], "s": [(4,)]}
    for name, shapes in (blobs | {"d": [(4, 4, 2, 2), (4,)], "f": [(5, 128), (5,)]}).items():
        layer = net.layer.add(name=name)
        for shape in shapes:
            layer.blobs.add(data=abs(normal(*shape)).ravel()).shape.dim[:] = shape
    if by_field := rng.random() < 0.6:
        damage_field(rng, net)
    data = net.SerializeToString()
    (weights := folder / "a.caffemodel").write_bytes(data if by_field else damage_bytes(rng, data))
    return use(path, weights=weights)


def tuning_case(rng, folder):
    """Whether the record was still used. It never raises, nor selects anything but a candidate."""
    key = tuned.Key(parse_workload("1x16x12x12,3x3,p1"), np.dtype(np.float32))
    cpu = describe_cpu(host())
    families = tunable(key.workload, key.dtype, cpu, False)
    book = tuned.Book(folder, "CPU", "isa", cpu)
    book.path.unlink(missing_ok=True)
    winners = {key: tuned.Winner(rng.choice(list(families)), 1, 2)}
    book.save(winners)
    text = book.path.read_text()
    values = map(json.dumps, (*INTEGERS, *FLOATS, None, True, "", [], {}, [[]]))
    damaged = damage_text(rng, text, list(values))
    book.path.write_bytes(damage_bytes(rng, text.encode()) if rng.random() < 0.4 else damaged)
    book = tuned.Book(folder, "CPU", "isa", cpu)
    found = book.find(key)
    assert found is None or any(found in (first, *rest) for first, rest in families.items())
    book.save(winners)
    assert book.find(key) == winners[key].schedule
    return found is not None


def run_cases(kind, seeds, folder):
    """For a process of its own. The last line that it prints names the case that ended it."""
    warnings.simplefilter("ignore")
    # A damaged size may be valid, and then must not fill the real machine.
    machine.memory_bytes = lambda: MEMORY_BYTES
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    outcomes, failures = set(), []
    for seed in seeds:
        print(kind, seed, flush=True)  # noqa: T201
        faulthandler.dump_traceback_later(SECONDS_A_CASE, exit=True)
        try:
            outcomes.add(globals()[f"{kind}_case"](random.Random(seed), Path(folder)))
        except Exception:  # noqa: BLE001  (all of a batch's failures are reported together)
            failures.append(f"{kind} {seed}: {traceback.format_exc(-2)}")
    assert not failures, "\n".join(failures)
    assert outcomes == {True, False}
