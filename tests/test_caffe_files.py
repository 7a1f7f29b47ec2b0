"""Caffe's files: their forms, names, weights and errors, and `faltung convert`."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_close, normal
from network_helpers import NETWORK_BOUND, classifier, make, peer

import faltung as fl
from faltung.cli import main
from faltung.formats.caffe import schema

DATA = Path(__file__).parents[2] / "shared/data/caffe"
public = pytest.mark.skipif(not DATA.is_dir(), reason="needs the public Caffe files")

INPUT = 'input: "data" input_dim: 1 input_dim: 2 input_dim: 8 input_dim: 8\n'
FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" }'
BODY = f"""layer {{ name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param {{ num_output: 3 kernel_size: 3 {FILLERS} }} }}
layer {{ name: "relu" type: "ReLU" bottom: "conv" top: "conv" }}
layer {{ name: "pool" type: "Pooling" bottom: "conv" top: "pool"
  pooling_param {{ kernel_size: 2 stride: 2 }} }}
layer {{ name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
  inner_product_param {{ num_output: 4 {FILLERS} }} }}
"""
HEAD = f"""layer {{ name: "slope" type: "PReLU" bottom: "fc" top: "fc" }}
layer {{ name: "fc2" type: "InnerProduct" bottom: "fc" top: "fc2"
  inner_product_param {{ num_output: 5 transpose: true {FILLERS} }} }}
layer {{ name: "prob" type: "Softmax" bottom: "fc2" top: "prob" }}
"""
TRAINING = f"""layer {{ name: "d" type: "Data" top: "data" top: "label" include {{ phase: TRAIN }}
  data_param {{ batch_size: 7 }} transform_param {{ crop_size: 8 mean_value: [1, 2] }} }}
layer {{ name: "d" type: "Data" top: "data" top: "label" include {{ phase: TEST }} }}
{BODY}
layer {{ name: "hits" type: "Accuracy" bottom: ["fc", "label"] top: "hits"
  exclude {{ phase: TRAIN }} }}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: ["fc", "label"] }}
layer {{ name: "aux" type: "SoftmaxWithLoss" bottom: ["fc", "label"] top: "aux" loss_weight: 0.25 }}
"""
X = normal(3, 2, 8, 8)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text, **options):
    Path("net.prototxt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return fl.load("net.prototxt", **options)


def caffemodel(form="layer", **layers):
    net = schema.caffemodel()()
    for name, arrays in layers.items():
        layer = net.layer.add() if form == "layer" else net.layers.add()
        layer = layer.layer if form == "v0" else layer
        layer.name = name
        for array in map(np.asarray, arrays):
            blob = layer.blobs.add(data=array.ravel())
            if form == "layer":
                blob.shape.dim[:] = array.shape
            else:
                blob.num, blob.channels, blob.height, blob.width = (1, 1, 1, *array.shape)[-4:]
    Path("net.caffemodel").write_bytes(net.SerializeToString())
    return "net.caffemodel"


def arrays(net, *layers):
    return {n: [w for key, w in net.weights.items() if key.startswith(f"{n}.")] for n in layers}


@public
@pytest.mark.parametrize("path", sorted(DATA.glob("*/*.prototxt")), ids=lambda path: path.stem)
def test_public_files_load_and_analyse(path):
    shape = None
    if "train_test" in path.name:
        shape = (2, 3, 32, 32) if "cifar" in path.name else (2, 1 + ("siam" in path.name), 28, 28)
    for phase in ("train", "test") if "train" in path.name else ("test",):
        net = fl.load(path, phase=phase, input_shape=shape)
        assert bool(net.graph.losses) == ("train" in path.name)
        analysis = net.analyze()
        for port in net.outputs:
            assert len(analysis[port.name].shape) == len(port.shape)


@public
@pytest.mark.parametrize(
    ("name", "size"),
    [("det1", (12, 12)), ("det1", (37, 50)), ("det2", (24, 24)), ("det3", (48, 48))],
)
def test_mtcnn_matches_opencv_and_converts(name, size):
    import cv2

    text, weights = (str(DATA / f"mtcnn/{name}.{end}") for end in ("prototxt", "caffemodel"))
    x, other = normal(2, 3, *size), cv2.dnn.readNetFromCaffe(text, weights)
    results = fl.load(text, weights=weights).run({"data": x})
    other.setInput(x)
    assert main(["convert", text, "net.onnx", "--weights", weights]) == 0
    converted = peer("net.onnx").run(list(results), {"data": x})
    for ours, saved, wanted in zip(
        results.values(), converted, other.forward(list(results)), strict=True
    ):
        assert_close(ours, wanted, NETWORK_BOUND)
        assert_close(saved, wanted, NETWORK_BOUND)


@public
@pytest.mark.parametrize("name", ["v0_lenet", "v1_lenet"])
def test_the_forms_of_lenet_agree(name):
    old, new = (fl.load(DATA / f"bvlc/{n}.prototxt", seed=1) for n in (name, "lenet"))
    assert np.array_equal(old(x := normal(2, 1, 28, 28)), new(x))


@public
def test_the_siamese_twins_share_their_weights():
    path = DATA / "bvlc/mnist_siamese_train_test.prototxt"
    net = fl.load(path, seed=0, input_shape=(2, 2, 28, 28))
    assert len(net.weights) == 10
    net.weights["conv1.weight"] = normal(20, 1, 5, 5)
    twins = net.run({"pair_data": normal(2, 1, 28, 28).repeat(2, 1)}, ["feat", "feat_p"])
    assert_close(twins["feat"], twins["feat_p"], NETWORK_BOUND)


def test_legacy_layers_pad_and_share():
    text = f"""{INPUT}
    layers {{ layer {{ name: "p" type: "padding" pad: 1 }} bottom: "data" top: "p" }}
    layers {{ layer {{ name: "a" type: "conv" num_output: 2 kernelsize: 3 biasterm: false
      weight_filler {{ value: 1 }} }} bottom: "p" top: "a" }}
    layers {{ name: "b" type: INNER_PRODUCT bottom: "a" top: "b" param: "w"
      inner_product_param {{ num_output: 2 bias_term: false weight_filler {{ value: 1 }} }} }}
    layers {{ name: "c" type: CONVOLUTION bottom: "a" top: "c" param: "w"
      blob_share_mode: PERMISSIVE
      convolution_param {{ num_output: 2 kernel_size: 8 bias_term: false }} }}"""
    net = load(text, seed=0)
    assert list(net.weights) == ["a.weight", "b.weight"]
    for y in net(np.ones_like(X)):
        assert_close(y.reshape(3, 2), np.full((3, 2), 4.0 * 22**2), NETWORK_BOUND)
    with pytest.raises(ValueError, match=r"layer 'c'.*shared 'w'"):
        load(text.replace("PERMISSIVE", "STRICT"))


@pytest.mark.parametrize(
    "declaration",
    [
        INPUT,
        'input: "data" input_shape { dim: 1 dim: 2 dim: 8 dim: 8 }',
        'layer { type: "Input" top: "data" input_param { shape: { dim: [1, 2, 8, 8] } } }',
        (
            'layer { type: "MemoryData" top: "data" '
            "memory_data_param { channels: 2 height: 8 width: 8 } }"
        ),
    ],
)
def test_ways_to_declare_an_input(declaration):
    assert load(declaration + BODY).graph.default_shapes == {"data": (1, 2, 8, 8)}
    net = load(declaration + BODY, input_shape=(1, 5, 10, 10))
    assert net.graph.weights["fc.weight"].shape == (4, 48)


def test_phases_choose_layers_and_agree_on_weights():
    with pytest.raises(ValueError, match=r"'data'.*input_shape"):
        load(TRAINING)
    train, test = load(TRAINING, phase="train", seed=3), load(TRAINING, seed=3, input_shape=X.shape)
    assert train.graph.default_shapes == {"data": (7, 2, 8, 8), "label": (7,)}
    assert [port.name for port in test.outputs] == ["hits", "loss", "aux"]
    assert train.graph.losses == {"loss": 1, "aux": 0.25}
    wanted = test(X, np.float32([0, 3, 1]))[1:]
    for dtype in np.uint8, np.int64, np.float64:
        assert train(X, np.array([0, 3, 1], dtype)) == wanted
    assert pickle.loads(pickle.dumps(train))(X, [0, 3, 1]) == wanted
    assert load(TRAINING, phase="train", seed=4)(X, [0, 3, 1]) != wanted
    gradients = train.gradients({"data": X, "label": np.array([0, 3, 1])})
    assert gradients.loss == pytest.approx(1.25 * wanted[0], rel=1e-5)


@pytest.mark.parametrize(
    ("rule", "included"),
    [
        ('include { stage: "a" phase: TRAIN }', True),
        ('include { stage: "b" } include { min_level: 2 }', True),
        ('include { not_stage: "a" }', False),
        ("exclude { max_level: 1 }", True),
        ("exclude { max_level: 2 }", False),
    ],
)
def test_stages_and_levels(rule, included):
    state = 'state { phase: TRAIN level: 2 stage: "a" }'
    last = f'layer {{ type: "TanH" bottom: "fc" top: "y" {rule} }}'
    assert load(state + INPUT + BODY + last).outputs[0].name == ("y" if included else "fc")


def test_a_blob_names_its_final_value():
    flip = 'layer { name: "flip" type: "Power" bottom: "data" top: "data" power_param {scale: -1}}'
    net = load(INPUT + flip + BODY, seed=0)
    seen = net.run({"data": X}, ["data/after_flip", "conv/before_relu", "conv"])
    assert np.array_equal(seen["data/after_flip"], -X)
    assert seen["conv/before_relu"].min() < 0
    assert np.array_equal(seen["conv"], np.maximum(seen["conv/before_relu"], 0))
    assert {"flip", "conv", "relu", "pool", "fc"} <= {node.name for node in net.graph.nodes}


@pytest.mark.parametrize("form", ["layer", "v1", "v0"])
def test_a_caffemodel_gives_the_weights(form):
    net = load(INPUT + BODY, seed=0)
    path = caffemodel(form, unused=[[1.0]], **arrays(net, "conv", "fc"))
    assert np.array_equal(load(INPUT + BODY, weights=path)(X), net(X))


@pytest.mark.parametrize(("count", "mean", "variance"), [(10, 1, 4), (0, 0, 0)])
def test_batch_norm_divides_by_its_third_blob(count, mean, variance):
    text = INPUT + 'layer { name: "bn" type: "BatchNorm" bottom: "data" top: "y" }'
    net = load(text, weights=caffemodel(bn=[[10, 10], [40, 40], [count]]))
    assert [w.tolist() for w in net.weights.values()] == [[mean] * 2, [variance] * 2]
    assert_close(net(X), (X - mean) / np.sqrt(variance + 1e-5), 1e-6)


def test_without_weights_a_network_loads_but_does_not_run():
    net = load(INPUT + BODY)
    assert "169 weights" in repr(net)
    assert "fc.weight: float32[4, 27]" in repr(net.weights)
    with pytest.raises(ValueError, match="has no values: give a caffemodel"):
        net(X)
    filled = load(INPUT + BODY, seed=0)
    for name, values in filled.weights.items():
        net.weights[name] = values
    assert np.array_equal(net(X), filled(X))


def test_a_seed_fills_only_what_the_caffemodel_lacks():
    path = caffemodel(conv=[np.ones((3, 2, 3, 3)), np.ones(3)])
    with pytest.raises(ValueError, match="layer 'fc': the caffemodel has no weights"):
        load(INPUT + BODY, weights=path)
    net = load(INPUT + BODY, weights=path, seed=0)
    assert (net.weights["conv.weight"] == 1).all()
    assert net.weights["fc.weight"].std() > 0


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 3, 3, 3), 3], r"shape \(3, 2, 3, 3\), but .* \(2, 3, 3, 3\)"),
        ([(3, 2, 3, 3)], "no bias"),
        ([(3, 2, 3, 3), 3, 3], "the caffemodel has 3"),
    ],
)
def test_wrong_weights_give_their_layer(shapes, message):
    with pytest.raises(ValueError, match=f"layer 'conv': .*{message}"):
        load(INPUT + BODY, weights=caffemodel(conv=map(np.ones, shapes)))


@pytest.mark.parametrize("length", [0, 40])
def test_a_truncated_caffemodel(length):
    path = Path(caffemodel(conv=[np.ones(100)]))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="not a caffemodel, or is truncated"):
        load(INPUT + BODY, weights=path)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(end):
    net = load(INPUT + BODY, seed=0)
    blobs = arrays(net, "conv", "fc")
    path = caffemodel(conv=blobs["conv"], dénsité=blobs["fc"])
    text = f"# größe {{\n{INPUT}{BODY}".replace('"fc"', "'dénsité' # née\n").replace("\n", end)
    saved = load(text.encode("utf-8-sig") + "# café".encode("latin-1"), weights=path)
    assert np.array_equal(saved.run({"data": X})["dénsité"], net(X))


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("num_output: 3", "num_output: three", 3),
        ("stride: 2", "stride 2", 6),
        ("stride: 2", "pool: MEAN", 6),
        ('"relu"', '"relu', 4),
    ],
)
def test_a_syntax_error_gives_its_line(old, new, line):
    with pytest.raises(ValueError, match=rf"net\.prototxt, line {line}:"):
        load((INPUT + BODY).replace(old, new))


def test_a_missing_brace_is_traced_to_the_next_layer():
    with pytest.raises(ValueError, match=r'Expected "}".*line 5: .*"layer"'):
        load(INPUT + BODY.replace('bottom: "conv" top: "conv" }', 'bottom: "conv" top: "conv"'))


def test_unknown_fields_warn_and_unknown_layers_are_listed():
    with pytest.warns(UserWarning, match="line 6.*strid"):
        load(INPUT + BODY.replace("stride: 2", "strid: 2 fork_param { a: [1, 2] b { c: D } }"))
    others = 'layer { name: "a" type: "Python" python_param { } } layer { name: "b" type: "LSTM" }'
    with pytest.raises(ValueError, match="Python layer 'a'\n  LSTM layer 'b'"):
        load(INPUT + BODY + others)


@pytest.mark.parametrize(
    "options",
    [{"phase": "val"}, {"seed": -1}, {"input_shape": (1, 0)}, {"input_shape": {"x": (1,)}}],
)
def test_wrong_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        load(INPUT + BODY, **options)
    with pytest.raises(ValueError, match="prototxt"):
        fl.load(classifier(), **options)


def assert_slides(net, path, size, step):
    """Each position of the converted file's output is the network's result on that crop."""
    x = normal(2, net.inputs[0].shape[1], size + step, size + 2 * step)
    onnx.checker.check_model(path, full_check=True)
    for y in fl.load(path)(x), *peer(path).run(None, {net.inputs[0].name: x}):
        assert y.shape[2:] == (2, 3)
        for i, j in np.ndindex(2, 3):
            crop = x[:, :, i * step : i * step + size, j * step : j * step + size]
            assert_close(y[:, :, i, j], net(crop), NETWORK_BOUND)


def test_a_caffe_classifier_slides(capsys):
    net = load(INPUT + BODY + HEAD, seed=0)
    options = "--seed", "0", "--fully-convolutional", "--json"
    assert main(["convert", "net.prototxt", "out.onnx", *options]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"] == ["prob: float32[?, ?, ?, ?]"]
    assert_slides(net, "out.onnx", 8, 2)


@pytest.mark.parametrize(
    "head",
    [
        "p = GlobalAveragePool(c) f = Flatten(p) y = Gemm<transB = 1, alpha = 2.0>(f, small, b)",
        "f = Reshape(c, rows) m = MatMul(f, large) a = Add(m, b) y = Softmax(a)",
    ],
)
def test_an_onnx_classifier_slides(head):
    text = f"g (float[N, 3, 6, 6] x) => (float[N, 5] y) {{ c = Conv(x, w) {head} }}"
    weights = {"w": normal(4, 3, 3, 3), "small": normal(5, 4), "large": normal(64, 5) / 40}
    onnx.save(make(text, b=normal(5), rows=np.int64([-1, 64]), **weights), "in.onnx")
    assert main(["convert", "in.onnx", "out.onnx", "--fully-convolutional"]) == 0
    assert_slides(fl.load("in.onnx"), "out.onnx", 6, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("net.prototxt out.onnx --phase train", "--weights"),
        ("net.prototxt out.onnx --seed 0", "input_shape"),
        ("net.prototxt out.onnx --seed 0 --phase train --fully-convolutional", "'loss"),
        ("net.caffemodel out.onnx", "load the prototxt"),
        ("net.prototxt net.caffemodel --seed 0 --phase train", "not a name for an ONNX file"),
        ("free.onnx out.onnx --fully-convolutional", "give --input-shape"),
    ],
)
def test_convert_reports_a_mistake_in_one_line(capsys, arguments, message):
    Path("net.prototxt").write_text(TRAINING)
    onnx.save(classifier(), "free.onnx")
    assert main(["convert", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path(arguments.split()[1]).exists()
