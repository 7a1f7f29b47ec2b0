"""Quantized models against ONNX Runtime, and the counts that keep them fast."""

import math

import numpy as np
import onnx
import pytest
from helpers import normal, set_band_cache
from network_helpers import make, peer

import faltung as fl
from faltung.graph import primitives
from faltung.runtime import engine

IMAGE = 2, 3, 16, 16
SHAPES = {
    "first": (16, 3, 3, 3),
    "w": (16, 16, 3, 3),
    "v": (16, 16, 1, 1),
    "u": (16, 16, 1, 1),
    "up": (16, 16, 2, 2),
    "overlapping": (16, 16, 3, 4),
    "joined": (16, 32, 3, 3),
    "depthwise": (16, 1, 3, 3),
    "dense": (10, 16),
    "matrix": (16, 12),
    "line": (16, 16, 3),
    "bias": (16,),
    "last": (10,),
}
CONSTANTS = {
    "pads": np.int64([0, 0, 1, 0, 0, 0, 2, 1]),
    "twice": np.float32([1, 1, 2, 2]),
    "signal": np.int64([2, 16, 256]),
    "zero": np.float32(0),
    "six": np.float32(1.5),
}
SAME, HALVE = "<pads = [1, 1, 1, 1]>", "<kernel_shape = [2, 2], strides = [2, 2]>"
STEM = f"s = Conv{SAME}(x, first, bias); a = Relu(s); "
# What follows the stem, and its steps. Quantizing the image is one more, and so is the stem.
BODIES = {
    "residual": (
        (
            f"b = Conv{SAME}(a, w, bias); c = Add(b, a); d = Relu(c);"
            "e = Conv<strides = [2, 2]>(d, v, bias);"
            "f = Conv<strides = [2, 2]>(d, u); g = Add(e, f); y = Relu(g)"
        ),
        3,
    ),
    "classifier": (
        "b = GlobalAveragePool(a); c = Flatten(b); y = Gemm<transB = 1>(c, dense, last)",
        3,
    ),
    "unet": (
        (
            f"b = MaxPool{HALVE}(a); c = ConvTranspose<strides = [2, 2]>(b, up, bias);"
            f"d = Concat<axis = 1>(a, c); y = Conv{SAME}(d, joined)"
        ),
        3,
    ),
    "overlapping": (f"y = ConvTranspose<strides = [2, 2], {SAME[1:]}(a, overlapping, bias)", 1),
    "mobile": (
        (
            f"b = Conv<group = 16, {SAME[1:]}(a, depthwise, bias); c = Clip(b, zero, six);"
            "y = Conv(c, v)"
        ),
        2,
    ),
    "padded": ("b = Pad(a, pads); y = Conv(b, w)", 1),
    "resized": (f'b = AveragePool{HALVE}(a); c = Resize(b, "", twice); y = Conv(c, v)', 2),
    "matmul": ("b = Transpose<perm = [0, 2, 3, 1]>(a); y = MatMul(b, matrix)", 1),
    "signal": ("b = Reshape(a, signal); y = Conv(b, line, bias)", 2),
}
GATED = "b = Sigmoid(a); c = Mul(a, b); d = LeakyRelu(c); e = Conv(d, v); y = Softmax<axis = 1>(e)"


def oracle(model, feeds):
    """ONNX Runtime's results, node by node as the file has them."""
    return peer(model, optimize=False).run(None, feeds)


@pytest.fixture
def quantized(tmp_path):
    """ONNX Runtime's quantization of the stem and a body."""
    from onnxruntime import quantization as ort

    class Images(ort.CalibrationDataReader):
        def __init__(self):
            self.left = [{"x": normal(*IMAGE)}]

        def get_next(self):
            return self.left.pop() if self.left else None

    def run(body, form="QDQ", codes="QUInt8", **options):
        body = (STEM + body).replace(";", " ")
        weights = {
            name: normal(*shape, seed=seed) / np.float32(math.sqrt(math.prod(shape[1:])))
            for seed, (name, shape) in enumerate(SHAPES.items())
        }
        used = {name: w for name, w in (weights | CONSTANTS).items() if name in body}
        model = make(f"g (float{list(IMAGE)} x) => (float[] y) {{ {body} }}", **used)
        del model.opset_import[1]
        source, path = tmp_path / "float.onnx", tmp_path / "quantized.onnx"
        onnx.save(model, source)
        # Without VNNI, ONNX Runtime's own integer kernels saturate on full-range weights.
        options |= {"per_channel": form != "dynamic", "reduce_range": form != "QDQ"}
        if form == "dynamic":
            ort.quantize_dynamic(source, path, weight_type=ort.QuantType.QUInt8, **options)
        else:
            types = {"quant_format": ort.QuantFormat[form], "activation_type": ort.QuantType[codes]}
            ort.quantize_static(source, path, Images(), **types, **options)
        return onnx.load(path)

    return run


@pytest.fixture
def run(monkeypatch):
    """Run a model, and return its outputs and the pieces of each segment."""
    made, lowering = [], engine.Lowering
    monkeypatch.setattr(engine, "Lowering", lambda *a: made.append(lowering(*a)) or made[-1])

    def call(model, feeds):
        made.clear()
        return list(fl.load(model).run(feeds).values()), [segment.pieces for segment in made]

    return call


def units(pieces):
    return [unit for piece in pieces for unit in piece.units]


def products(pieces):
    kinds = primitives.Conv, primitives.ConvTranspose, primitives.MatMul
    return [unit for unit in units(pieces) if isinstance(unit.primitive, kinds)]


def assert_on_integers(pieces):
    assert {type(unit.primitive) for unit in products(pieces)} <= {*primitives.INTEGER_PRODUCTS}
    assert products(pieces)


def with_binary_scales(model):
    """With powers of two as scales nothing rounds but QuantizeLinear, which meets many ties."""
    for tensor in model.graph.initializer:
        if tensor.name.endswith("scale"):
            scale = 2 ** np.round(np.log2(onnx.numpy_helper.to_array(tensor)))
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(scale, "f"), tensor.name))
    return model


@pytest.mark.parametrize("codes", ["QUInt8", "QInt8"])
@pytest.mark.parametrize("name", BODIES)
def test_qdq_models_run_on_bytes_and_round_as_onnx_does(quantized, run, name, codes):
    (body, steps), feeds = BODIES[name], {"x": normal(*IMAGE, seed=1)}
    model = with_binary_scales(quantized(body, codes=codes))
    (y,), (pieces,) = run(model, feeds)
    np.testing.assert_array_equal(y, oracle(model, feeds)[0])
    assert_on_integers(pieces)
    assert sum(len(piece.steps) for piece in pieces) <= 2 + steps
    stored = [unit.output for unit in units(pieces)[:-1] if math.prod(unit.output.shape) > 32]
    assert {tensor.dtype for tensor in stored} == {np.dtype(np.uint8)}


def test_epilogues_are_short_and_clamps_cost_nothing(quantized, run):
    options = {"extra_options": {"QDQKeepRemovableActivations": True}}
    for extra in {}, options:
        model = with_binary_scales(quantized(BODIES["residual"][0], **extra))
        (y,), (pieces,) = run(model, feeds := {"x": normal(*IMAGE)})
        np.testing.assert_array_equal(y, oracle(model, feeds)[0])
        programs = [str(unit.program) for unit in products(pieces)]
        assert "relu" not in "".join(programs)
        if not extra:
            plain, residual = "affine, quantize", "affine, quantize, affine, affine, quantize"
            assert programs[:3] == [plain, residual, plain]


def test_integer_layers_run_by_bands(quantized, run, monkeypatch):
    set_band_cache(monkeypatch, 2**10)
    model = with_binary_scales(quantized(BODIES["mobile"][0]))
    (y,), (pieces,) = run(model, feeds := {"x": normal(*IMAGE)})
    np.testing.assert_array_equal(y, oracle(model, feeds)[0])
    assert max(len(piece.units) for piece in pieces) > 1


@pytest.mark.parametrize(
    ("form", "codes"),
    [("QDQ", "QUInt8"), ("QOperator", "QUInt8"), ("QOperator", "QInt8"), ("dynamic", None)],
)
@pytest.mark.parametrize("name", ["residual", "classifier", "unet", "resized", "matmul", "gated"])
def test_all_forms_are_native_and_close(quantized, run, name, form, codes):
    model = quantized(GATED if name == "gated" else BODIES[name][0], form, codes)
    (y,), (pieces,) = run(model, feeds := {"x": normal(*IMAGE, seed=1)})
    if name != "unet" or form == "QDQ":  # The other forms leave ConvTranspose in float.
        assert_on_integers(pieces)
    # Averages and sums that fall on a tie may round either way, and later layers spread that.
    wanted = oracle(model, feeds)[0]
    steps = abs(y - wanted) / (np.ptp(wanted) / 255)
    assert steps.max() < 3
    assert steps.mean() < (0.5 if name == "resized" else 0.05)


def test_layers_after_a_cold_node_stay_on_integers(quantized, run):
    model = with_binary_scales(quantized("b = Floor(a); y = Conv(b, v)"))
    (y,), (_, pieces) = run(model, feeds := {"x": normal(*IMAGE)})
    np.testing.assert_array_equal(y, oracle(model, feeds)[0])
    assert_on_integers(pieces)


def test_float_weights_are_never_computed(quantized, run, monkeypatch):
    shapes, dequantize = [], primitives.Dequantize.__call__
    monkeypatch.setattr(
        primitives.Dequantize,
        "__call__",
        lambda p, *a: shapes.append(a[0].shape) or dequantize(p, *a),
    )
    run(quantized(BODIES["classifier"][0]), {"x": normal(*IMAGE)})
    assert sorted(shapes) == [(10,), (16,)]  # the biases


def test_inner_signed_tensors_can_be_outputs(quantized, run):
    model = with_binary_scales(quantized(BODIES["unet"][0], codes="QInt8"))
    names = [node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear"]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, 3, None) for name in names)
    results, _ = run(model, feeds := {"x": normal(*IMAGE)})
    for actual, wanted in zip(results, oracle(model, feeds), strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize(("weight", "integer"), [(1, True), (127, False)])
def test_sums_that_could_leave_int32_stay_in_float(run, weight, integer):
    depth = 2**17
    text = f"""g (uint8[1, {depth}] x) => (float[1, 2] y) {{
        a = DequantizeLinear(x, one) b = DequantizeLinear(w, one) y = MatMul(a, b) }}"""
    model = make(text, one=np.float32(1), w=np.full((depth, 2), weight, np.int8))
    (y,), (pieces,) = run(model, {"x": np.full((1, depth), 255, np.uint8)})
    np.testing.assert_allclose(y, depth * 255.0 * weight, 1e-4)
    assert isinstance(products(pieces)[0].primitive, primitives.IntegerMatMul) == integer


def test_conv_integer_is_exact_beyond_float32(run):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(230, 256, (n, 128, 3, 3), np.uint8) for n in (1, 5))
    text = "g (uint8[1, 128, 3, 3] x, uint8 z) => (int32[] y) { y = ConvInteger(x, w, z, zeros) }"
    zeros = np.arange(5, dtype=np.uint8)
    (y,), (_,) = run(make(text, w=w, zeros=zeros), {"x": x, "z": np.array(3, np.uint8)})
    wanted = ((x.astype(int) - 3) * (w.astype(int) - zeros[:, None, None, None])).sum((1, 2, 3))
    np.testing.assert_array_equal(y.ravel(), wanted)


def test_a_lone_quantization_divides_and_a_byte_image_is_cast_natively(run):
    text = """g (uint8[256] x) => (int8[256] q, float[256] y) {
        a = Cast<to = 1>(x) b = Mul(a, k) c = Abs(b)
        q = QuantizeLinear(c, s, z) y = DequantizeLinear(q, s, z) }"""
    model = make(text, k=np.float32(0.35), s=np.float32(0.7), z=np.int8(-7))
    results, (_,) = run(model, feeds := {"x": np.arange(256, dtype=np.uint8)})
    for actual, wanted in zip(results, oracle(model, feeds), strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def test_dynamic_quantization_of_zeros_has_a_scale_of_one(run):
    text = "g (float[4] x) => (uint8[4] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(x) }"
    (q, scale, zero_point), (_,) = run(make(text), {"x": np.zeros(4, np.float32)})
    assert (q.tolist(), scale, zero_point) == ([0] * 4, 1, 0)


def test_a_scale_of_the_wrong_length_is_refused():
    model = make("g (float[1, 4] x) => (uint8[1, 4] y) { y = QuantizeLinear(x, s) }", s=normal(3))
    with pytest.raises(ValueError, match=r"the scale must have shape \(4,\)"):
        fl.load(model)(normal(1, 4))


@pytest.mark.parametrize("algorithm", ["direct", "winograd2"])
@pytest.mark.parametrize(
    "product",
    [
        f"Conv{SAME}(x, w)",
        f"Conv<group = 4, {SAME[1:]}(x, narrow)",
        f"Conv<group = 16, {SAME[1:]}(x, depthwise)",
        "MatMul(x, x)",
    ],
)
def test_float_products_store_bytes_from_their_epilogue(product, algorithm):
    rng = np.random.default_rng(0)
    x, w, depthwise = (
        rng.integers(-2, 3, shape).astype(np.float32)
        for shape in ((1, 16, 24, 24), SHAPES["w"], SHAPES["depthwise"])
    )
    x[..., :12, :] = 0  # Winograd treats blank tiles apart.
    text = f"""g (float[1, 16, 24, 24] x) => (uint8[] y) {{
        a = {product} y = QuantizeLinear(a, s, z) }}"""
    model = make(text, w=w, narrow=w[:4, :4], depthwise=depthwise, s=np.float32(1), z=np.uint8(100))
    y = fl.load(model, algorithm=algorithm)(x)
    np.testing.assert_array_equal(y, oracle(model, {"x": x})[0], strict=True)
