import csv
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
import pytest
from field_graphs import FieldGraph
from helpers import normal
from network_helpers import classifier, kernels_made, make

import faltung as fl
from faltung.analysis import Analysis
from faltung.analysis.chain import parse_chain
from faltung.formats import onnx as onnx_format

DATA = Path(__file__).parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")
ALEXNET = "conv:11/4 pool:3/2 conv:5p2 pool:3/2 conv:3p1 conv:3p1 conv:3p1 pool:3/2"
ALEXNET_FIELDS = "11/4/0 19/8/0 51/8/16 67/16/16 99/16/32 131/16/48 163/16/64 195/32/64"


def chain(text):
    return fl.Network(parse_chain(text, 3))


def vgg(*depths):
    stages = zip(depths, (64, 128, 256, 512, 512), strict=True)
    return " ".join(f"conv:3p1k{width} " * depth + "pool:2/2" for depth, width in stages)


def field(body, shape=(1, 4, 12, 12), **weights):
    model = make(f"g (float[N, C, H, W] x) => (float[] y) {{ {body} }}", **weights)
    return fl.load(model).analyze(shape)["y"].receptive_field


def test_alexnet_and_vgg_have_their_published_fields():
    _, *layers = chain(ALEXNET).analyze((1, 3, 227, 227)).values()
    assert " ".join(str(info.receptive_field) for info in layers) == ALEXNET_FIELDS
    last = chain(vgg(2, 2, 3, 3, 3)).analyze((1, 3, 224, 224))["pool5"].receptive_field
    assert (last.size, last.stride, last.padding) == ((212, 212), (32, 32), (90, 90))


@needs_data
@pytest.mark.parametrize("size", [224, 321])
@pytest.mark.parametrize(
    ("net", "depths"), [("vgg_16", (2, 2, 3, 3, 3)), ("vgg_a", (1, 1, 2, 2, 2))]
)
def test_the_published_table(net, depths, size):
    with (DATA / "receptive-fields" / "rf_table.csv").open() as file:
        rows = [r for r in csv.DictReader(file) if (r["net"], r["resolution"]) == (net, str(size))]
    total, found = 0, {}
    for info in chain(vgg(*depths)).analyze((1, 3, size, size)).values():
        total += info.flops
        found[str(info.receptive_field)] = total / 1e9
    assert len(rows) == 13
    for row in rows:  # The table also counts the biases, which the chain lacks.
        key = f"{row['rf']}/{row['stride']}/{row['padding']}"
        assert found[key] == pytest.approx(float(row["gflops"]), rel=0.025)


@needs_data
@pytest.mark.parametrize("size", [224, 321])
def test_same_padding_follows_the_size_as_published(size):
    with (DATA / "receptive-fields" / "rf_table.csv").open() as file:
        rows = [r for r in csv.DictReader(file) if r["net"] == "mobilenet_v1"]
    wanted = [
        f"{r['rf']}/{r['stride']}/{r['padding']}" for r in rows if r["resolution"] == str(size)
    ]
    body = "\n".join(
        f'x{i + 1} = Conv<auto_pad = "SAME_UPPER", strides = [{s}, {s}]>(x{i}, w)'
        for i, s in enumerate((2, 1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1))
    )
    net = fl.load(
        make(f"g (float[1, 1, H, W] x0) => (float[] x14) {{ {body} }}", w=normal(1, 1, 3, 3))
    )
    assert [str(i.receptive_field) for i in net.analyze((1, 1, size, size)).values()][1:] == wanted


@needs_data
def test_caffes_alexnet():
    net = fl.load(DATA / "caffe" / "bvlc" / "bvlc_alexnet_deploy.prototxt")
    analysis = net.analyze((1, 3, 227, 227))
    names = "conv1", "pool1", "conv2", "pool2", "conv3", "conv4", "conv5", "pool5"
    assert " ".join(str(analysis[name].receptive_field) for name in names) == ALEXNET_FIELDS
    assert analysis.parameters == 60_965_224
    # The ReLU works in place, so the blob has the convolution's figures.
    assert (analysis["conv1"].flops, analysis["conv1"].parameters) == (2 * 105_415_200, 34_944)
    assert net.input_size_for((6, 12), output="pool5") == (227, 419)
    assert net.analyze((1, 3, 224, 227)).misfits["pool1"] == ((0, 0), (1, 0))


@needs_data
def test_every_caffe_file_is_analysed_without_weights():
    paths = sorted(DATA.glob("caffe/*/*.prototxt"))
    assert paths
    for path in paths:
        shape = (2, 3, 32, 32) if "cifar10" in path.name else (2, 1, 28, 28)
        shape = (2, 3, 224, 224) if "googlenet" in path.name else shape
        shape = (2, 2, 28, 28) if "siamese" in path.name else shape
        sizeless = "train" in path.name or "v0" in path.name
        analysis = fl.load(path, input_shape=shape if sizeless else None).analyze()
        assert analysis.flops > 0
        assert all(info.shape is not None for info in analysis.values()), path


@pytest.mark.parametrize("seed", range(18))
def test_fields_are_the_support_of_a_gradient(seed):
    graph = FieldGraph(seed)
    net, shape = fl.load(graph.model, algorithm="direct"), (4, 4, 91, 96)
    info = net.analyze(shape)[graph.output]
    # Each sample probes one of four neighbours, which differ after upsampling.
    places = [(info.shape[2] // 2 + n - 2, info.shape[3] // 2 + n - 2) for n in range(4)]
    dy = np.zeros(info.shape, np.float32)
    for sample, place in enumerate(places):
        dy[sample, :, *place] = 1
    dx = net.gradients({"x": np.ones(shape, np.float32)}, {graph.output: dy}, wrt=["x"])["x"]
    for sample, place in enumerate(places):
        found = np.nonzero(dx[sample].any(0))
        measured = tuple(range(i.min(), i.max() + 1) if len(i) else range(0) for i in found)
        window = info.receptive_field.window(*place)
        assert measured == (window if all(window) else (range(0), range(0)))


def test_parallel_branches_take_the_wider_field():
    body = """a = Conv<pads = [1, 1, 1, 1]>(x, small)
              b = Conv<pads = [2, 2, 2, 2]>(x, large)
              c = Concat<axis = 1>(a, b)
              y = Conv(c, small)"""
    assert str(field(body, small=normal(2, 4, 3, 3), large=normal(2, 4, 5, 5))) == "7/1/2"


def test_rearranging_changes_the_stride():
    assert field("y = DepthToSpace<blocksize = 2>(x)").stride == (Fraction(1, 2),) * 2
    assert field("y = DepthToSpace<blocksize = 2>(x)", (1, 4, 1, 1)).stride == (Fraction(1, 2),) * 2
    assert str(field("y = SpaceToDepth<blocksize = 3>(x)")) == "3/3/0"


def test_channels_last_inputs_are_recognised():
    body = "a = Transpose<perm = [0, 3, 1, 2]>(x) y = Conv<strides = [2, 1]>(a, w)"
    found = field(body, (1, 9, 12, 4), w=normal(2, 4, 3, 5))
    assert (found.size, found.stride, found.image) == ((3, 5), (2, 1), (9, 12))


def test_global_operators_see_the_whole_image():
    gated = field("a = GlobalAveragePool(x) y = Mul(x, a)", (1, 4, 9, 12))
    assert (str(gated), gated.size) == ("whole image", (9, 12))
    assert field("y = Softmax<axis = 3>(x)").whole == (False, True)
    assert field("y = Softmax<axis = 1>(x)").size == (1, 1)


def test_a_resize_that_drifts_has_a_field_that_holds_it():
    body = 'y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , s)'
    found = field(body, s=np.float32([1, 1, 2, 2]))
    assert found.stride == (Fraction(1, 2),) * 2
    for row in range(24):
        assert {row * 11 // 23, -(-row * 11 // 23)} <= set(found.window(row, 0)[0])
    assert max(found.size) <= 3


def test_costs_need_no_kernels():
    before = kernels_made()
    analysis = fl.load(classifier()).analyze((2, 3, 40, 50))
    info = analysis["d"]
    assert (info.shape, info.bytes) == ((2, 16, 40, 50), 256_000)
    assert (info.flops, info.parameters) == (2 * 64_000 * 144, 2304)
    assert info.intensity == info.flops / (2 * 256_000 + 4 * 2304)
    assert analysis.parameters == 432 + 4 * 16 + 2304 + 160
    assert analysis["y"].flops == 2 * 2 * 160
    algorithm = info.algorithm
    assert kernels_made() == before
    assert algorithm in fl.Conv2d(normal(16, 16, 3, 3), padding=1).explain(info.shape)
    assert (
        fl.load(classifier(), algorithm="im2col").analyze((1, 3, 9, 9))["d"].algorithm == "im2col"
    )


def test_cold_and_unsupported_nodes_hide_only_what_follows_them():
    text = """g (float[1, 2, 6, 6] x) => (float[] y, float[] z, float[] r) {
        a = CumSum(x, axis)  y = Conv(a, w)
        b = own.Unheard(x)  z = Relu(b)
        r = Conv(x, w)
    }"""
    model = make(text, axis=np.int64(2), w=normal(3, 2, 3, 3))
    analysis = Analysis(onnx_format.load(model), {})
    assert analysis["a"].algorithm == "NumPy"
    assert (analysis["y"].shape, analysis["y"].receptive_field) == ((1, 3, 4, 4), None)
    assert analysis["z"].shape is None
    assert analysis["r"].receptive_field.size == (3, 3)


def test_ten_thousand_nodes():
    body = "\n".join(f"x{i + 1} = MaxPool<kernel_shape = [2, 1]>(x{i})" for i in range(10_000))
    net = fl.load(make(f"g (float[1, 1, 10001, 1] x0) => (float[] x10000) {{ {body} }}"))
    assert net.analyze()["x10000"].receptive_field.size == (10_001, 1)


def test_densenet():
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_densenet121.onnx"
    assert fl.load(path).analyze().flops == pytest.approx(5.7e9, rel=0.02)


def test_input_sizes():
    assert chain(ALEXNET).input_size_for((6, 12)) == (227, 419)
    assert chain(vgg(1, 1, 1, 1, 1)).input_size_for(7) == (224, 224)
    assert chain("conv:3 up:2 conv:3").input_size_for((10, 4)) == (8, 5)
    assert fl.load(classifier()).input_size_for((5, 9), "features") == (5, 9)
    with pytest.raises(ValueError, match="height of 9; the nearest is 8 or 10"):
        chain("conv:3 up:2").input_size_for(9)
    with pytest.raises(ValueError, match="does not follow the input's height"):
        fl.load(classifier()).input_size_for(7)


@pytest.mark.parametrize("seed", range(9))
def test_the_input_size_gives_the_output_size(seed):
    graph = FieldGraph(seed)
    net = fl.load(graph.model)
    size = net.analyze((1, 4, 50, 61))[graph.output].shape[2:]
    assert net.analyze((1, 4, *net.input_size_for(size)))[graph.output].shape[2:] == size


def test_discarded_pixels_and_the_sizes_that_avoid_them():
    analysis = chain(ALEXNET).analyze((1, 3, 224, 227))
    assert analysis.misfits["conv1"] == ((1, 0), (0, 0))
    assert str(analysis["conv1"].misfit) == "discards 1 row"
    assert analysis.nearest_sizes() == ((195, 227), (227, 227))
    assert not chain(ALEXNET).analyze((1, 3, 195, 227)).misfits


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        (None, ValueError, "leaves the shape of 'x' open"),
        ((3, 8, 8), ValueError, "has 4 axes"),
        ((1, 4, 8, 8), ValueError, "Conv node .* need 3 channels"),
        ({"z": (1, 3, 8, 8)}, ValueError, "no input named 'z'"),
        ((1, 3, 8.0, 8), TypeError, "integer"),
    ],
)
def test_bad_shapes(shape, error, message):
    with pytest.raises(error, match=message):
        fl.load(classifier()).analyze(shape)
