import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from faltung.cli import main
from faltung.cli.results import choose_targets

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = RGB[..., 0]
X = np.random.default_rng(1).standard_normal((1, 3, 6, 8), np.float32)


def save_model(signature, body):
    text = f'<ir_version: 8, opset_import: ["" : 17]> g {signature} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), "model.onnx")


def identity(port="float[N, 3, H, W]"):
    save_model(f"({port} x) => ({port} y)", "y = Identity(x)")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    identity()
    Image.fromarray(RGB).save("a.png")
    np.save("x.npy", X)


@pytest.fixture
def run(capsys):
    return lambda *arguments: (main(["run", "model.onnx", *arguments]), *capsys.readouterr())


@pytest.fixture
def result(run):
    def result(*arguments):
        status, _, errors = run(*arguments, "-o", "y.npy")
        assert (status, errors) == (0, "")
        return np.load("y.npy")

    return result


def nchw(pixels):
    return np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3)).transpose(2, 0, 1)[None]


def palette():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(RGB.tobytes())
    image.info["transparency"] = bytes(range(48))
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "pixels"),
    [
        ("rgb.PNG", Image.fromarray(RGB), RGB),
        ("grey.png", Image.fromarray(GREY), GREY),
        ("bits.png", Image.fromarray(GREY > 99), (GREY > 99) * 255),
        ("palette.png", palette(), RGB),
        ("rgba.png", Image.fromarray(np.dstack([RGB, GREY])), RGB),
        ("deep.png", Image.fromarray(GREY * np.uint16(251)), GREY * (251 / 257)),
        ("deep.pgm", Image.fromarray(GREY * np.uint16(251)), GREY * (251 / 257)),
        ("float.tif", Image.fromarray(GREY / np.float32(255)), GREY),
    ],
)
def test_every_kind_of_image_gives_rgb_from_0_to_1(result, name, image, pixels):
    image.save(name)
    assert_allclose(result(name), nchw(pixels) / 255, atol=1e-6)


@pytest.mark.parametrize("name", ["turned.png", "turned.tif"])
def test_an_image_is_turned_as_its_exif_data_asks(result, name):
    exif = Image.Exif()
    exif[0x0112] = 6  # The stored picture must be turned clockwise.
    Image.fromarray(RGB).save(name, exif=exif)
    assert_array_equal(result(name, "--scale", "1"), nchw(np.rot90(RGB, -1)))


def test_channels_are_ordered_then_scaled_then_normalised(result):
    y = result("a.png", "--bgr", "--scale", "1/2", "--mean", "1,2,3", "--std", "4,5,8")
    assert_allclose(y, nchw((RGB[..., ::-1] / 2 - [1, 2, 3]) / [4, 5, 8]), rtol=1e-6)


def resized(height, width):
    return np.asarray(Image.fromarray(RGB).resize((width, height), Image.Resampling.BILINEAR))


@pytest.mark.parametrize(
    ("sides", "options", "pixels"),
    [
        ("H, W", "--resize 5x9", resized(5, 9)),
        ("H, W", "--resize 12", resized(12, 16)),
        ("H, W", "--crop 2x4", RGB[2:4, 2:6]),
        ("H, W", "--resize 12 --crop 10", resized(12, 16)[1:11, 3:13]),
        ("4, 4", "", resized(4, 4)),
        ("4, 4", "--resize 6", RGB[1:5, 2:6]),
        ("3, W", "", resized(3, 4)),
    ],
)
def test_the_size_follows_the_options_and_then_the_model(result, sides, options, pixels):
    identity(f"float[1, 3, {sides}]")
    assert_array_equal(result("a.png", "--scale", "1", *options.split()), nchw(pixels))


def test_the_imagenet_preset(result):
    pixels = resized(256, 341)[16:240, 58:282] / 255
    expected = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert_allclose(result("a.png", "--imagenet"), nchw(expected), atol=1e-5)


@pytest.mark.parametrize("port", ["float[1, 3, H, W]", "float[N, H, W, 3]", "uint8[1, H, W, 3]"])
def test_an_image_comes_back_as_it_went_in(run, port):
    identity(port)
    assert run("a.png", "--bgr", "-o", "b.PNG")[0] == 0
    assert_array_equal(Image.open("b.PNG"), RGB)


def test_a_map_of_class_scores_is_written_as_indices(run):
    identity("float[1, C, H, W]")
    np.save("x.npy", X[:, :2])
    assert run("x.npy", "-o", "b.png")[0] == 0
    assert_array_equal(Image.open("b.png"), X[0, :2].argmax(axis=0))


@pytest.mark.parametrize("x", [np.asfortranarray(X), X.astype("f8"), X.astype(">f4"), X[0]])
def test_an_array_is_taken_in_any_order_and_precision_and_without_its_batch(result, x):
    np.save("x.npy", x)
    assert_array_equal(result("x.npy"), X, strict=True)


def test_several_inputs_and_outputs(run):
    port = "float[1, 3, 6, 8]"
    save_model(f"({port} a, {port} b) => ({port} file, {port} d)", "file = Add(a, b) d = Sub(a, b)")
    np.savez("both.npz", b=X, a=3 * X)
    assert run("both.npz", "-o", "y.npz")[0] == 0
    with np.load("y.npz") as saved:
        assert_allclose([saved["file"], saved["d"]], [4 * X, 2 * X], rtol=1e-6)

    for name, factor in (("a/1", 5), ("a/2", 7), ("b/2", 3), ("b/1", 4)):
        Path(name).parent.mkdir(exist_ok=True)
        np.save(name, factor * X)
    assert run("a=a", "b=b", "-o", "out", "--format", "npy")[0] == 0
    assert_allclose([np.load("out/1.d.npy"), np.load("out/2.d.npy")], [X, 4 * X], rtol=1e-5)
    assert run("b", "a=x.npy", "--tensor", "d", "-o", "out")[0] == 0
    assert_allclose(np.load("out/2.npy"), -2 * X, rtol=1e-5)
    assert "nothing feeds the input 'b'" in run("x.npy")[2]


def test_an_output_s_name_cannot_lead_out_of_the_folder():
    (files,) = choose_targets("out", "npy", [Path("a.png")], ["../../y", "/y", "Y", "y"])
    assert {file.parent for file in files.values()} == {Path("out")}
    assert len({file.name.lower() for file in files.values()}) == 4


def test_a_folder_s_strays_are_skipped_and_a_bad_file_stops_nothing(run):
    Path("in/inner.png").mkdir(parents=True)
    for name in ("a.png", "a.BMP", "z.png"):
        Image.fromarray(RGB).save(f"in/{name}")
    for name in ("notes.txt", "._a.png", "cut.png"):
        Path("in", name).write_bytes(Path("a.png").read_bytes()[:70])
    status, output, errors = run("in", "-o", "out", "--json")
    assert status == 1
    assert {file.name for file in Path("out").iterdir()} == {"a.png.npy", "a.BMP.npy", "z.npy"}
    assert [Path(failure["input"]).name for failure in json.loads(output)["failures"]] == [
        "cut.png"
    ]
    assert len(errors.splitlines()) == 2
    assert "holds the inputs" in run("in", "-o", "in")[2]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("names.txt", "ant\n[b]ee\ncat\n"),
        ("names.json", '["ant", "[b]ee", "cat"]'),
        ("names.json", '{"id2label": {"1": "[b]ee", "0": "ant", "2": "cat"}}'),
    ],
)
@pytest.mark.parametrize("scores", [[0.1, 0.7, 0.2], np.log([1, 7, 2])])
def test_a_classifier_s_top_classes(run, file, text, scores):
    identity("float[N, 3]")
    Path(file).write_text(text)
    np.save("x.npy", scores)
    arguments = "x.npy", "--labels", file, "--top", "2"
    top = json.loads(run(*arguments, "--json")[1])["runs"][0]["outputs"][0]["top"]
    assert [entry["label"] for entry in top] == ["[b]ee", "cat"]
    assert [entry["probability"] for entry in top] == pytest.approx([0.7, 0.2])
    assert run(*arguments)[1].splitlines()[2].split()[:4] == ["x.npy", "1", "[b]ee", "70.0%"]


def test_the_profile_and_values_that_json_cannot_hold(run):
    save_model("(float[1, 3, 6, 8] x) => (float[1, 3, 6, 8] y)", "[root] y = Sqrt(x)")
    report = json.loads(run("x.npy", "--profile", "--json", "--threads", "1")[1])
    assert report["runs"][0]["outputs"][0]["not_finite"] == (X < 0).sum()
    assert "root" in json.dumps(report["profile"])
    assert "root" in run("x.npy", "--profile")[1]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.png", "missing.png: no such file"),
        ("z=x.npy", "inputs are x"),
        ("empty", "holds no images"),
        ("text.png", "text.png: not an image"),
        ("text.npy", "text.npy: damaged"),
        ("objects.npy", "pickled"),
        ("objects.npz", "pickled"),
        ("flat.npy", "flat.npy: "),
        ("a.png -o a.png", "is an input"),
        ("a.png -o link.png", "is an input"),
        ("x.npy -o .", "is an input"),
        ("a.png x.npy -o y.npy", "name a folder"),
        ("a.png -o y.txt", "cannot write .txt"),
        ("a.png -o y.npy --format png", "contradicts"),
        ("batch.npy -o a.png", "not one image"),
        ("a.png --resize 0", "--resize"),
        ("a.png --crop 9", "cannot cut"),
        ("a.png --mean 1,2", "2 values of mean"),
        ("a.png --mean nan", "--mean"),
        ("a.png --std 0", "cannot be 0"),
        ("a.png --labels text.png", "do not fit"),
        ("a.png --tensor z", "'z'"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(run, arguments, message):
    Path("empty").mkdir()
    for name in ("text.png", "text.npy"):
        Path(name).write_text("some\nwords")
    np.save("objects.npy", np.array([Trap()]))
    np.savez("objects.npz", x=np.array([Trap()]))
    np.save("flat.npy", X.ravel())
    np.save("batch.npy", X.repeat(2, axis=0))
    Path("link.png").hardlink_to("a.png")

    def files():
        return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}

    before = files()
    status, output, errors = run(*arguments.split())
    assert (status, output) == (1, "")
    (line,) = errors.splitlines()
    assert message in line
    assert files() == before


@pytest.mark.parametrize(
    ("command", "unused"),
    [("run model.onnx x.npy", {"faltung.bench", "torch"}), ("info", {"onnx", "PIL", "torch"})],
)
def test_a_command_imports_only_what_it_uses(command, unused):
    program = "import sys, faltung.cli; assert not faltung.cli.main(); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program, *command.split()], text=True)
    assert not unused & set(output.splitlines()[-1].split())
