import json
from html.parser import HTMLParser

import onnx
import pytest
from network_helpers import classifier

from faltung.cli import main

CHAIN = "--layers", "conv:11/4k8 pool:3/2 conv:5p2"


@pytest.fixture
def analyze(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")
    return lambda *arguments: (main(["analyze", *arguments]), *capsys.readouterr())


def test_the_table(analyze):
    status, out, _ = analyze(*CHAIN, "--output-size", "27")
    assert status == 0
    for text in "51/8/16", "1x8x26x26", "discards 1 row", "219 or 227", "needs an input of 227":
        assert text in out


def test_json_with_the_backward_pass(analyze):
    report = json.loads(analyze("model.onnx", "--shape", "2x3x8x9", "--backward", "--json")[1])
    tensors = {tensor["name"]: tensor for tensor in report["tensors"]}
    assert tensors["features"]["shape"] == [2, 16, 8, 9]
    assert tensors["features"]["receptive_field"]["size"] == [5, 5]
    assert tensors["y"]["receptive_field"]["whole"] == [True, True]
    convolutions = [step["flops"] for step in report["backward"] if step["operator"] == "Conv"]
    assert convolutions == [2 * tensors["d"]["flops"], 2 * tensors["a"]["flops"]]


def test_an_input_size_needs_no_shape(analyze):
    status, out, _ = analyze("model.onnx", "--output-size", "4x5", "--tensor", "d")
    assert (status, out) == (0, "An output of 4x5 at 'd' needs an input of 4x5.\n")


def test_names_stay_text_in_the_page(analyze, tmp_path):
    name = '"></title><b id=x>é&amp;'
    model = classifier()
    model.graph.node[-1].name = model.graph.node[-1].output[0] = model.graph.output[0].name = name
    onnx.save(model, "model.onnx")
    assert analyze("model.onnx", "--shape", "1x3x8x8", "--backward", "--html", "page.html")[0] == 0
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text("utf-8"))
    assert texts.count(name) == 3  # the box and both tables
    kinds = [tag for tag, _ in tags]
    assert not {"b", "script", "link", "img"} & set(kinds)
    assert (kinds.count("g"), kinds.count("path")) == (10, 10)
    places = [attributes["transform"] for tag, attributes in tags if tag == "g"]
    assert len(set(places)) == len(places)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "either a model or --layers"),
        (("--layers", "conv:0"), "'conv:0' is not a layer"),
        (("--layers", "conv:300"), "conv1"),
        (("model.onnx",), "leaves the shape"),
        (("absent.onnx",), "absent.onnx"),
        (("model.onnx", "--shape", "1x3x8x8", "--html", "model.onnx"), "will not be overwritten"),
    ],
)
def test_mistakes_are_one_line(analyze, arguments, message):
    status, out, err = analyze(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
