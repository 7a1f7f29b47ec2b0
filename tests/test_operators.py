"""Each rule's corner cases against ONNX Runtime or onnx's reference, and its errors."""

import itertools
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from tracing import interpret

from faltung.graph import cold
from faltung.graph.constants import Constant
from faltung.graph.model import Graph, ModelError, Node, Port
from faltung.graph.protos import to_proto
from faltung.graph.segments import needed, parameters, trace_segment
from faltung.graph.trace import Tensor
from faltung.workload import ShapeError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
ort = pytest.importorskip("onnxruntime")

END = np.iinfo(np.int64).max


def data(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def node(op, inputs, outputs, opset=21, **attributes):
    name = f"the {op} for {outputs}"
    return Node(op, name, tuple(inputs.split(",")), tuple(outputs.split(",")), attributes, opset)


def graph_of(nodes, outputs="y", **weights):
    ports = tuple(Port(name, None, None) for name in outputs.split(","))
    constants = {k: w if isinstance(w, Constant) else Constant.of(w) for k, w in weights.items()}
    return Graph(tuple(nodes), (Port("x", None, None),), ports, constants)


def single(op, x, *others, outputs="y", **attributes):
    """A graph of one node on the input `x` and on weights, and that input."""
    names = ["" if w is None else f"w{i}" for i, w in enumerate(others)]
    weights = {name: np.asarray(w) for name, w in zip(names, others, strict=True) if name}
    only = node(op, ",".join(["x", *names]), outputs, **attributes)
    return graph_of([only], outputs, **weights), x


def model_of(graph, x):
    model = helper.make_graph(
        [to_proto(n) for n in graph.nodes],
        "test",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), None)],
        [helper.make_empty_tensor_value_info(port.name) for port in graph.outputs],
        [numpy_helper.from_array(w.value, name) for name, w in graph.weights.items()],
    )
    opsets = [helper.make_opsetid("", graph.nodes[0].opset)]
    return helper.make_model(model, opset_imports=opsets, ir_version=10)


def runtime(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(model.SerializeToString(), options)


def check(graph, x, oracle=runtime, cold_ops=()):
    results, segments = interpret(graph, {"x": x})
    assert tuple(s.cold.op for s in segments if s.cold) == cold_ops
    for y, expected in zip(results, oracle(model_of(graph, x)).run(None, {"x": x}), strict=True):
        assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
        assert_allclose(y, expected, rtol=2e-5, atol=2e-5)
    return segments


def trace(graph, shape):
    live = {"x": Tensor(shape, np.dtype(np.float32))}
    return trace_segment(graph, graph.nodes, 0, live, ["y"])


def op_of(case):
    return case[0].nodes[0].op if isinstance(case, tuple) else ""


X, SIGNAL, C = data(2, 6, 7, 8), data(2, 6, 9), data(6)
WIDE = floats(-100, -20, -3, -0.5, 0, 0.5, 3, 20, 100)
UNARY = "Neg Abs Reciprocal Sqrt Exp Log Erf Relu LeakyRelu Elu Selu Celu Sigmoid HardSigmoid"
UNARY += " HardSwish Tanh Gelu Softplus Softsign Mish Identity Dropout Clip"
REDUCTIONS = [f"Reduce{kind}" for kind in ("Mean", "Sum", "Max", "Min", "L1", "L2", "SumSquare")]
SAME = "SAME_UPPER", "SAME_LOWER"

VALID = [
    *(single(op, WIDE) for op in UNARY.split()),
    *(single(op, X, data(6, 1, 8)) for op in ("Add", "Sub", "Mul", "Div", "PRelu")),
    *(single(op, X, data(8), data(7, 1)) for op in ("Sum", "Mean", "Max", "Min")),
    *(single("Pow", WIDE, np.float32(e)) for e in (1, 2, 3, 0.5, 0.75, -2)),
    single("Pow", WIDE, ints(2).reshape(1, 1)),
    single("Max", floats(np.nan, 1), floats(1, np.nan)),
    single("Gelu", WIDE, approximate="tanh"),
    single("Celu", WIDE, alpha=2.0),
    single("Clip", WIDE, None, np.float32(1)),
    single("Clip", WIDE, np.float32(2), np.float32(1)),
    single("Clip", WIDE, opset=7, min=-1.0),
    single("Conv", X, data(4, 3, 3, 2), data(4), group=2, pads=(0, 1, 2, 3), dilations=(2, 1)),
    *(single("Conv", X, data(4, 6, 2, 3), strides=(2, 2), auto_pad=p) for p in (*SAME, "VALID")),
    single("Conv", SIGNAL, data(4, 6, 3), data(4), pads=(2, 1), strides=(2,)),
    single("Conv", data(0, 6, 5, 5), data(4, 6, 3, 3), data(4)),
    *(
        single("ConvTranspose", X, data(6, 2, 3, 4), data(4), group=2, strides=(2, 3), **more)
        for more in (
            {"pads": (1, 0, 2, 3), "output_padding": (1, 2), "dilations": (2, 1)},
            *({"auto_pad": p} for p in (*SAME, "VALID")),
            {"output_shape": (14, 22)},
            {"output_shape": (16, 27)},
            {"output_shape": (2, 4, 14, 22), "auto_pad": "SAME_UPPER"},
        )
    ),
    single("ConvTranspose", SIGNAL, data(6, 2, 3), strides=(2,), pads=(1, 0)),
    single("MaxPool", X, kernel_shape=(2, 3), dilations=(2, 1), pads=(1, 0, 0, 2)),
    single("MaxPool", SIGNAL, kernel_shape=(2,), strides=(2,), ceil_mode=1),
    single("MaxPool", data(1, 1, 2, 2), kernel_shape=(3, 3), strides=(2, 2), ceil_mode=1),
    *(single("AveragePool", X, kernel_shape=(2, 3), strides=(2, 2), auto_pad=p) for p in SAME),
    *(single(op, x) for op in ("GlobalAveragePool", "GlobalMaxPool") for x in (X, SIGNAL)),
    single("Gemm", data(5, 3), data(4, 5), data(3, 1), transA=1, transB=1, alpha=2.0, beta=0.5),
    *(
        single("MatMul", data(*a), data(*b))
        for a, b in itertools.product([(5,), (2, 1, 3, 5)], [(5,), (4, 5, 2)])
    ),
    *(single(op, X, ints(-1, 1), keepdims=0) for op in REDUCTIONS),
    single("ReduceMean", X, opset=13, axes=(2, 3)),
    single("ReduceSum", X),
    single("ReduceSum", X, ints(), noop_with_empty_axes=1),
    *(single(op, X * 30, axis=1, opset=v) for op in ("Softmax", "LogSoftmax") for v in (11, 13)),
    single("Softmax", X, opset=11),
    *(single("BatchNormalization", x, C, C + 1, -C, C * C) for x in (X, SIGNAL, data(3, 6))),
    single("BatchNormalization", SIGNAL, *[data(6, 9) ** 2] * 4, opset=7, spatial=0),
    single("InstanceNormalization", X, C, -C),
    single("GroupNormalization", X, C, -C, num_groups=2),
    single("LayerNormalization", X, data(7, 8), data(7, 8), axis=2, outputs="y,mean,inverse"),
    single("LayerNormalization", X, data(8)),
    *(single("LRN", X, size=5, alpha=0.5, beta=beta, bias=2.0) for beta in (0.75, 0.6)),
    *(
        single("Pad", X, ints(0, 0, 3, -1, 0, 0, -2, 4), mode=mode)
        for mode in ("constant", "reflect", "edge")
    ),
    single("Pad", X, ints(1, 2, 3, 4), None, ints(1, -1), mode="wrap"),
    single("Pad", SIGNAL, ints(0, 0, 2, 0, 0, 3), mode="reflect"),
    single("Pad", X, ints(1, 2), np.float32(7), ints(1)),
    single("Pad", SIGNAL, opset=7, pads=(1, 0, 2, 0, 1, 0), value=3.0),
    single("Concat", X, data(2, 0, 7, 8), data(2, 3, 7, 8), axis=-3),
    single("Split", X, outputs="a,b,c", axis=2, num_outputs=3),
    single("Split", X, ints(1, 5), outputs="a,b", axis=1),
    single("Split", X, outputs="a,b", axis=-1, opset=11),
    single("Slice", X, ints(-1, 1), ints(-END, END), ints(3, 1), ints(-2, 2)),
    single("Slice", X, ints(-99), ints(-END), ints(3), ints(-1)),
    single("Slice", X, ints(2), ints(END), ints(3), ints(2**40)),
    single("Slice", X, opset=9, starts=(1, -4), ends=(2, 99)),
    single("Gather", X, np.int64(-2), axis=1),
    single("Gather", X, ints(3), axis=-1),
    *(single("DepthToSpace", data(2, 8, 3, 5), blocksize=2, mode=m) for m in ("DCR", "CRD")),
    single("SpaceToDepth", data(2, 3, 4, 6), blocksize=2),
    single("Reshape", X, ints(0, -1, 4)),
    *(single("Flatten", X, axis=axis) for axis in (0, -1, 4)),
    single("Squeeze", data(1, 3, 1)),
    single("Squeeze", data(1, 3, 1), opset=11, axes=(-1,)),
    single("Unsqueeze", SIGNAL, ints(-1, 1)),
    single("Transpose", X),
    single("Expand", data(3, 1), ints(2, 1, 4)),
    single("Cast", X, to=TensorProto.FLOAT),
    single("Shape", X, start=1, end=-1),
    single("Size", X),
    single("ConstantOfShape", ints(2, 3), value=ints(END - 1)),
    single("Upsample", X, opset=7, scales=(1.0, 1.0, 2.0, 1.5)),
    single("Upsample", X, floats(1, 1, 2, 3), opset=9, mode="linear"),
    single("Resize", X, floats(1, 1, 0.6, 1.7), opset=10),
    single("Resize", data(1, 1, 10, 9), None, floats(1, 1, 0.7, 1 / 3), nearest_mode="floor"),
    single("Resize", SIGNAL, None, floats(1, 1, 2)),
    single("Resize", X, None, floats(1, 2, 2, 1), mode="linear"),
]


@pytest.mark.parametrize("case", VALID, ids=op_of)
def test_rule_matches_onnx_runtime(case):
    check(*case)


@pytest.mark.parametrize(
    "case",
    [
        single("Swish", WIDE / 10, opset=24),
        single("Swish", WIDE / 10, opset=24, alpha=2.0),
        *(single("Gemm", a, data(6, 4), data(4), transA=1, opset=29) for a in (C, SIGNAL)),
        single("Dropout", X, outputs="y,mask"),
        single("Pad", X, ints(20, 17), None, ints(2), mode="wrap"),
        single("Resize", X, None, None, ints(5, 9), axes=(3, 2), mode="linear"),
        *(
            single("Resize", X, None, None, ints(5, 9), axes=(2, 3), keep_aspect_ratio_policy=p)
            for p in ("not_larger", "not_smaller")
        ),
    ],
    ids=op_of,
)
def test_rule_matches_the_reference(case):
    check(*case, ReferenceEvaluator)


def test_a_crop_may_reach_into_the_padding():
    (y,), _ = interpret(single("Pad", C, ints(-7, 3), np.float32(5))[0], {"x": C})
    assert_array_equal(y, [5, 5])


def test_early_group_norm_has_one_scale_a_group():
    scale, bias = data(2), -data(2)
    (y,), _ = interpret(
        single("GroupNormalization", X, scale, bias, num_groups=2, opset=18)[0], {"x": X}
    )
    later = single("GroupNormalization", X, scale.repeat(3), bias.repeat(3), num_groups=2)[0]
    assert_array_equal(y, interpret(later, {"x": X})[0][0])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_pool_borders(op, ceil_mode):
    for kernel, stride, before, after in itertools.product((2, 3), (1, 2, 3), (0, 1), (0, 1)):
        attributes = {"count_include_pad": int(kernel == 3)} if op == "AveragePool" else {}
        attributes |= {"kernel_shape": (kernel,) * 2, "strides": (stride,) * 2}
        pads = before, after, after, before
        check(*single(op, data(1, 2, 5, 6), pads=pads, ceil_mode=ceil_mode, **attributes))


@pytest.mark.parametrize(
    "transform",
    [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    ],
)
@pytest.mark.parametrize(
    "method",
    [
        *(
            {"nearest_mode": r}
            for r in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        ),
        *({"mode": m, "antialias": a} for m in ("linear", "cubic") for a in (0, 1)),
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ],
    ids=str,
)
def test_resize(transform, method):
    attributes = {"coordinate_transformation_mode": transform, "extrapolation_value": 9.0, **method}
    roi = floats(0, 0, -0.25, 0.125, 1, 1, 0.75, 1.25)
    for target in [floats(1, 1, 1.75, 0.4375)], [None, ints(2, 6, 1, 16)]:
        check(*single("Resize", X, roi, *target, **attributes), ReferenceEvaluator)


@pytest.mark.parametrize(
    "case",
    [
        single("Conv", data(1, 2, 4, 4, 4), data(3, 2, 2, 2, 2), data(3)),
        single("MaxPool", data(1, 2, 4, 4, 4), kernel_shape=(2, 2, 2)),
        single("MaxPool", X[:1, :1], kernel_shape=(2, 2), strides=(2, 2), outputs="y,indices"),
        single("Slice", X, ints(3), ints(3), ints(1)),
        single("ReduceSum", data(0, 3), ints(0)),
        single("Gather", X, ints(1, 0), axis=1),
        single("Cast", X, to=TensorProto.INT32),
        single("Div", ints(-7, 7), ints(2)),
        single("DequantizeLinear", np.int16([-3, 5]), np.float32(0.5), np.int16(1), opset=21),
    ],
    ids=op_of,
)
def test_what_primitives_cannot_express_is_cold(case):
    assert check(*case, cold_ops=(op_of(case),))[0].calls == []


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (single("Conv", X, data(4, 5, 3, 3)), "need 5 channels"),
        (single("Conv", X, data(4, 6, 3)), "do not fit"),
        (single("Conv", X, data(4, 6, 9, 3)), "spans 9"),
        (single("Conv", X, data(4, 6, 3, 3), data(5)), "bias"),
        (single("Conv", X, data(4, 6, 3, 3), strides=(0, 1)), "strides"),
        (single("Conv", X, data(4, 6, 3, 3), strides=(1.0, 1.0)), "strides"),
        (single("Conv", X, data(4, 6, 3, 3), pads=(1, 1)), "pads"),
        (single("Conv", X, data(4, 6, 3, 3), pads=(2**30,) * 4), "too large"),
        (single("Conv", X, data(4, 6, 3, 3), kernel_shape=(2, 2)), "kernel_shape"),
        (single("Conv", X, data(4, 6, 3, 3), auto_pad="SAME"), "auto_pad"),
        (single("Conv", X, data(4, 6, 3, 3).astype(float)), "float32 and float64"),
        (single("Conv", X), "missing"),
        (single("Relu", X, X), "at most 1"),
        (single("ConvTranspose", X, data(6, 2, 1, 1), pads=(4,) * 4), "result of size"),
        (single("ConvTranspose", X, data(6, 2, 1, 1), output_shape=(1, 2, 3)), "output_shape"),
        (single("MaxPool", X), "kernel_shape is missing"),
        (single("MaxPool", X, kernel_shape=(9, 9)), "does not fit"),
        (single("Add", X, data(5)), "broadcast"),
        (single("PRelu", data(3), data(2, 3)), "slope"),
        (single("Clip", X, data(2)), "reshape"),
        (single("MatMul", X, data(7, 2)), "multiply"),
        (single("Gemm", data(1, 3), data(3, 4), data(2, 4)), "C of shape"),
        (single("BatchNormalization", X, C, C, C, data(5)), "variance"),
        (single("GroupNormalization", X, C, C, num_groups=4), "4 equal groups"),
        (single("Softmax", X, axis=4), "no axis 4"),
        (single("Concat", X, SIGNAL, axis=3), "cannot join"),
        (single("Split", X, ints(7, -1), outputs="y,z", axis=1), "cannot split"),
        (single("Slice", X, ints(0), ints(1), ints(0), ints(0)), "step"),
        (single("Gather", X, np.int64(2)), "index 2"),
        (single("Transpose", X, perm=(0, 1, 1, 2)), "not an order"),
        (single("Reshape", X, ints(5, -1)), "cannot reshape"),
        (single("Reshape", X, ints(-2, -336)), "cannot reshape"),
        (single("Squeeze", X, ints(0)), "size 1"),
        (single("Unsqueeze", X, ints(0, 0)), "distinct"),
        (single("DepthToSpace", X, blocksize=2), "6 channels"),
        (single("Expand", data(1), ints(2**31)), "too large"),
        (single("Expand", data(1), ints(2**20, 2**20)), "too large"),
        (single("Expand", data(1), ints(-1)), "negative"),
        (single("Pad", X, ints(-5, -5), None, ints(2)), "crop more"),
        (single("Resize", X), "either scales or sizes"),
        (single("Resize", X, None, floats(1, 1, np.nan, 1)), "cannot resize"),
        (single("Resize", X, None, None, ints(2, 6, 7, 2**30)), "too large"),
        (single("Cast", X, to=999), "no type"),
    ],
    ids=op_of,
)
def test_invalid_node_is_named(case, message):
    with pytest.raises((ShapeError, ModelError), match=f"^{op_of(case)} node 'the .*{message}"):
        trace(case[0], case[1].shape)


def test_shape_arithmetic_folds_with_integer_semantics():
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape,last", "width"),
        node("Sub", "one,width", "negative"),
        node("Div", "negative,two", "half"),  # -7 / 2 is -3
        node("Abs", "half", "size"),
        node("Mod", "size,big", "kept"),
        node("Div", "big,one", "exact"),
        node("Concat", "kept,last", "target", axis=0),
        node("Reshape", "x,target", "y"),
    ]
    graph = graph_of(nodes, "y,exact", last=ints(-1), one=ints(1), two=ints(2), big=ints(END))
    (segment,) = check(graph, X)
    assert [call.output.shape for call in segment.calls] == [(3, 224)]
    assert segment.live["exact"].constant.value == END
    assert parameters(nodes, graph.weights) == {n.outputs[0] for n in nodes[:-1]}


def test_an_empty_batch_flows_through_a_free_size():
    segment = trace(single("Reshape", X, ints(0, -1))[0], (0, 6, 2, 2))
    assert (segment.cold, segment.live["y"].shape) == (None, (0, 24))


def test_tracing_reads_no_weights_and_shares_what_it_derives():
    def unread(*shape):
        return Constant(shape, np.dtype(np.float16), lambda: pytest.fail("a weight was read"))

    nodes = [
        node("Conv", "x,w,c", "a"),
        node("BatchNormalization", "a,c,c,c,c", "b"),
        node("ReduceMean", "b", "d", opset=13, axes=(2, 3), keepdims=0),
        node("Gemm", "d,m,c", "e", transB=1),
        node("Cast", "e", "y", to=TensorProto.FLOAT16),
    ]
    graph = graph_of(nodes, w=unread(4, 3, 3, 3), c=unread(4), m=unread(4, 4))
    first, second = (
        [x.constant for call in trace(graph, (1, 3, n, n)).calls for x in call.inputs if x.constant]
        for n in (5, 9)
    )
    assert first == second
    assert [c.dtype for c in first] == [np.float32] * 6


def test_a_folded_node_is_not_redone_for_a_new_size():
    graph = graph_of([node("Sin", "w", "s"), node("Add", "x,s", "y")], w=data(3))
    first, second = (trace(graph, (n, 3)).calls[0].inputs[1].constant for n in (1, 2))
    assert first is second


def test_folding_has_a_size_limit():
    graph = graph_of([node("Tile", "w,n", "y")], w=data(1, 1), n=ints(2**18, 2**18))
    with pytest.raises(ShapeError, match=r"Tile node .* too large"):
        trace(graph, (1,))


def test_random_nodes_are_not_folded():
    graph = graph_of([node("RandomNormalLike", "w", "y")], w=data(3))
    assert trace(graph, (1,)).cold is graph.nodes[0]
    assert parameters(graph.nodes, graph.weights) == set()


def test_tracing_stops_before_a_computed_parameter():
    nodes = [
        node("Relu", "x", "image"),
        node("ReduceMax", "x", "peak", keepdims=0),
        node("Clip", "scales,,peak", "limited"),
        node("Resize", "image,,limited", "y"),
    ]
    first, _ = check(graph_of(nodes, "y,scales", scales=floats(1, 1, 2, 2)), X)
    assert (first.stop, first.cold, set(first.live)) == (3, None, {"image", "limited", "scales"})


def test_a_subgraph_sees_outer_tensors():
    def branch(op):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, ["a", "w"], [op])], op, [], [result])

    branches = {"then_branch": branch("Add"), "else_branch": branch("Mul")}
    choose = Node("If", "choose", ("flag", "a", "w"), ("y",), branches, 21)
    graph = graph_of([node("Relu", "x", "a"), choose], flag=np.array(False), w=data(8))
    check(graph, X, cold_ops=("If",))


def test_needed_follows_long_chains_and_skips_the_rest():
    nodes = [node("Relu", f"t{i}", f"t{i + 1}") for i in range(5000)]
    assert needed(graph_of(nodes), ["t4000"]) == tuple(nodes[:4000])
    with pytest.raises(ValueError, match="no tensor named 'absent'"):
        needed(graph_of(nodes), ["t1", "absent"])


def test_one_error_lists_every_unsupported_node():
    foreign = Node("Relu", "foreign", ("x",), ("z",), {}, 1, "com.example")
    nodes = [node("Relu", "x", "a"), node("Sin", "a", "b"), node("Unheard", "b", "y"), foreign]
    assert cold.unsupported(nodes) == nodes[2:]
    with pytest.raises(ModelError, match=r"(?s)the Unheard.*foreign.*com\.example"):
        cold.check_runnable(nodes)


def test_a_cold_failure_names_the_node():
    with pytest.raises(ModelError, match="Less node 'the Less for y' failed"):
        cold.evaluate(node("Less", "a,b", "y"), {"a": data(2), "b": data(3)})
