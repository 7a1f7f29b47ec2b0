"""Files as people have them, through `faltung run`, `run --tile`, `quantize` and `convert`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile
from helpers import assert_close, normal, random_bytes
from network_helpers import make
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from test_caffe_files import BODY, HEAD, INPUT, arrays, caffemodel, load
from test_quantize_winograd import entry, stored

import faltung as fl
from faltung.bench.int8 import distance
from faltung.cli import main

RGB = random_bytes(20, 24, 3)
DEEP = random_bytes(20, 24, 8).view(np.uint16)
FOLDER = Path("mes données été")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def faltung(*arguments):
    return main(list(map(str, arguments)))


def save_model(channels=3):
    """A convolution that passes each channel on."""
    port = f"float[N, {channels}, H, W]"
    w = np.eye(channels, dtype=np.float32)[..., None, None]
    onnx.save(make(f"g ({port} x) => ({port} y) {{ y = Conv(x, w) }}", w=w), "model.onnx")


def write_deep(name, pixels, **options):
    if name.endswith(".png"):
        cv2 = pytest.importorskip("cv2")
        cv2.imwrite(name, pixels[..., [2, 1, 0, 3][: pixels.shape[2]]])
    else:
        alpha = ["unassalpha"] * (pixels.shape[2] - 3)
        tifffile.imwrite(name, pixels, photometric="rgb", extrasamples=alpha, **options)


@pytest.mark.parametrize(("stored", "taken"), [(3, 3), (4, 4), (4, 3), (3, 4), (3, 1)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.png", {}),
        ("a.tif", {"rowsperstrip": 7}),
        ("a.tif", {"byteorder": ">"}),
        ("a.tif", {"byteorder": ">", "compression": "zlib"}),
    ],
)
def test_16_bit_colour_keeps_its_precision(name, options, stored, taken):
    save_model(taken)
    write_deep(name, DEEP[..., :stored], **options)
    assert faltung("run", "model.onnx", name, "-o", "y.npy") == 0
    wanted = np.dstack([DEEP[..., :stored] / 65535, np.ones((20, 24))])
    wanted = wanted[..., :3] @ [[0.299], [0.587], [0.114]] if taken == 1 else wanted[..., :taken]
    assert_allclose(np.load("y.npy")[0].transpose(1, 2, 0), wanted, atol=1e-6)


def awkward_files():
    """Files in a folder with an awkward name, and the pixels from 0 to 1 that each one holds."""
    FOLDER.mkdir()
    exif, grey = Image.Exif(), np.dstack([RGB[..., 0]] * 3)
    exif[0x0112] = 6
    palette = Image.fromarray(RGB).quantize()
    palette.save(FOLDER / "pälette.GIF")
    Image.fromarray(RGB).save(FOLDER / "on its side.PNG", exif=exif)
    Image.fromarray(RGB[..., :2]).save(FOLDER / "grey and alpha.png")
    Image.fromarray(RGB).convert("CMYK").save(FOLDER / "print.TIFF")
    write_deep(str(FOLDER / "deep.tif"), DEEP[..., :3])
    with (FOLDER / "fortran.NPY").open("wb") as file:
        np.save(file, np.asfortranarray(RGB.transpose(2, 0, 1) / 255, ">f8"))
    np.savez(FOLDER / "zipped.npz", RGB.transpose(2, 0, 1) / 255)
    pixels = {
        "pälette.GIF": np.asarray(palette.convert("RGB")),
        "on its side.PNG": np.rot90(RGB, -1),
        "grey and alpha.png": grey,
        "deep.tif": DEEP[..., :3] / 257,
        **dict.fromkeys(["print.TIFF", "fortran.NPY", "zipped.npz"], RGB),
    }
    return {FOLDER / name: x.transpose(2, 0, 1)[None] / 255 for name, x in pixels.items()}


@pytest.mark.parametrize("options", [(), ("--tile", "8")])
def test_awkward_files_give_their_pixels(options):
    save_model()
    for path, wanted in awkward_files().items():
        assert faltung("run", "model.onnx", path, "-o", "résultat final.NPY", *options) == 0
        assert_allclose(np.load("résultat final.NPY"), wanted, atol=1e-6, err_msg=str(path))


def test_a_folder_of_awkward_files_calibrates(capsys):
    save_model()
    x = np.float32(next(iter(awkward_files().values())))
    (FOLDER / "Thumbs.db").write_bytes(b"stray")
    assert faltung("quantize", "model.onnx", FOLDER, "-o", "modèle 8.ONNX") == 0
    assert "Thumbs.db" in capsys.readouterr().err
    assert_allclose(fl.load("modèle 8.ONNX")(x), x, atol=1 / 255)


@pytest.mark.parametrize("command", [("run",), ("run", "--tile", "8"), ("quantize",)])
@pytest.mark.parametrize("name", ["cut.png", "cut.npy", "empty.npy", "bytes.npy", "objects.npy"])
def test_a_bad_file_is_named_and_nothing_is_written(command, name, capsys):
    save_model()
    Image.fromarray(RGB).save("cut.png")
    np.save("cut.npy", normal(1, 3, 20, 24))
    for path in Path().glob("cut.*"):
        path.write_bytes(path.read_bytes()[:900])
    Path("empty.npy").touch()
    np.save("bytes.npy", RGB.transpose(2, 0, 1))
    np.save("objects.npy", np.array([{}]))
    before = set(Path().iterdir())
    target = "y.onnx" if command == ("quantize",) else "y.npy"
    assert faltung(*command, "model.onnx", name, "-o", target) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
    assert set(Path().iterdir()) == before


@pytest.fixture
def caffe_net():
    """A classifier of 8x8 RGB images, in net.prototxt and net.caffemodel."""
    net = load(INPUT.replace("input_dim: 2", "input_dim: 3") + BODY + HEAD, seed=0)
    caffemodel(**arrays(net, "conv", "fc", "slope", "fc2"))
    Image.fromarray(RGB).save("a.png")
    return net


CAFFE = "net.prototxt", "a.png", "--weights", "net.caffemodel"
SMALL = np.float32(Image.fromarray(RGB).resize((8, 8), Image.Resampling.BILINEAR))
SMALL = SMALL.transpose(2, 0, 1)[None] / 255


def test_a_prototxt_runs_at_the_size_that_it_declares(caffe_net, capsys):
    assert faltung("run", *CAFFE, "-o", "y.npy") == 0
    assert_close(np.load("y.npy"), caffe_net(SMALL))
    assert faltung("run", *CAFFE, "--tensor", "conv", "--tile", "8", "-o", "y.npy") == 0
    assert np.load("y.npy").shape == (1, 3, 18, 22)
    assert faltung("run", *CAFFE[:2]) == 1
    assert "weights" in capsys.readouterr().err


def test_a_caffe_network_is_quantized(caffe_net):
    assert faltung("quantize", *CAFFE) == 0
    assert 0 < distance(fl.load("net.int8.onnx")(SMALL), caffe_net(SMALL)) < 0.02
    samples = normal(16, 3, 8, 8)
    qnet = fl.quantize(caffe_net, samples)
    assert 0 < distance(qnet(samples), caffe_net(samples)) < 0.02
    assert qnet.analyze()["prob"].shape == (1, 5)


def test_no_command_writes_over_a_model(caffe_net, capsys):
    caffe_net.save("net.onnx")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert faltung("quantize", *CAFFE, "-o", "net.caffemodel") == 1
    assert faltung("convert", "net.onnx", "./net.onnx") == 1
    assert capsys.readouterr().err.count("is an input") == 2
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_calibrated_winograd_is_not_tiled():
    model, x = stored(entry(4)), random_bytes(1, 16, 30, 30)
    for port in (*model.graph.input, *model.graph.output):
        for axis in port.type.tensor_type.shape.dim[2:]:
            axis.Clear()
    with pytest.raises(fl.TilingError, match=r"Conv node 'y' runs by calibrated Winograd"):
        fl.load(model).run_tiled(x, 7)
    assert fl.load(model).run_tiled(x, 7, outputs="x").shape == x.shape
    exact = fl.load(model, algorithm="winograd")
    assert_array_equal(exact.run_tiled(x, 7), exact(x))
