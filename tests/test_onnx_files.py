"""Reading and writing ONNX files, good and bad."""

import os
import platform
import stat

import numpy as np
import onnx
import pytest
from helpers import normal, run_script
from network_helpers import classifier, make, peer
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

from faltung.files import write_whole
from faltung.formats.onnx import load, save, to_model, writer
from faltung.graph.model import ModelError, Port

posix = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and file modes")

BRANCHES = """g (bool flag, float[2] x) => (float[2] y) {
    y = If(flag) <
        then_branch = yes () => (float[2] t) {
            t = If(flag) <
                then_branch = a () => (float[2] u) { u = Add(late, w) },
                else_branch = b () => (float[2] v) { v = Neg(x) }
            >
        },
        else_branch = no () => (float[2] e) <float[2] own = {1, 2}> { e = Mul(x, own) }
    >
    late = Relu(x)
}"""


def values(graph):
    return {name: weight.value for name, weight in graph.weights.items()}


def assert_same_weights(graph, model):
    wanted = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    assert list(graph.weights) == list(wanted)
    for name, array in values(graph).items():
        assert_array_equal(array, wanted[name], strict=True)
        assert array.flags.aligned
        assert not array.flags.writeable


def test_paths_bytes_and_protos_give_one_graph_that_shares_nothing_with_them(tmp_path):
    model, path = classifier(), tmp_path / "model.json"
    data = bytearray(model.SerializeToString())
    path.write_bytes(data)
    graphs = [load(source) for source in (path, str(path), bytes(data), data, model)]
    assert model == classifier()
    model.graph.initializer[0].raw_data = bytes(len(model.graph.initializer[0].raw_data))
    data[:] = bytes(len(data))
    path.write_bytes(data)
    for graph in graphs:
        assert_same_weights(graph, classifier())
        assert graph.inputs == (Port("x", np.dtype("float32"), ("N", 3, "H", "W")),)
        assert [node.name for node in graph.nodes[:2]] == ["a", "b"]
        assert graph.nodes[0].attributes == {"pads": (1, 1, 1, 1)}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures glibc's heap")
def test_one_copy_of_the_weights_stays_resident(tmp_path):
    weights = {f"w{i}": np.full(1 << 18, i, np.float32) for i in range(64)}
    onnx.save(make(BRANCHES, w=normal(2), **weights), tmp_path / "model.onnx")
    run_script(f"""
        import psutil
        from faltung.formats.onnx import load

        np.ones(30 << 20, np.uint8)  # Once this is freed, smaller blocks come from the heap.
        before = psutil.Process().memory_info().rss
        graph = load({str(tmp_path / "model.onnx")!r})
        grown = psutil.Process().memory_info().rss - before
        assert grown < 1.25 * (64 << 20), grown
    """)


def sparse(indices):
    stored = numpy_helper.from_array(np.float32([5, 7]), "y")
    return helper.make_sparse_tensor(stored, numpy_helper.from_array(np.int64(indices)), [2, 2])


@pytest.mark.parametrize(
    ("attribute", "wanted"),
    [
        ({"value": numpy_helper.from_array(np.float16([[1, 2]]))}, np.float16([[1, 2]])),
        ({"value": helper.make_tensor("", onnx.TensorProto.INT8, [1], [-3])}, np.int8([-3])),
        ({"value_float": 1.5}, np.array(1.5, np.float32)),
        ({"value_floats": [1.5, 2.0]}, np.float32([1.5, 2])),
        ({"value_int": 2**40}, np.array(2**40, np.int64)),
        ({"value_ints": [1, -1]}, np.int64([1, -1])),
        ({"value_string": "ä"}, np.array("ä", object)),
        ({"value_strings": ["a", "b"]}, np.array(["a", "b"], object)),
        ({"sparse_value": sparse([1, 2])}, np.float32([[0, 5], [7, 0]])),
        ({"sparse_value": sparse([[0, 0], [1, 0]])}, np.float32([[5, 0], [7, 0]])),
    ],
)
def test_constant_nodes_become_weights(attribute, wanted):
    model = make("g () => (y) {}")
    model.graph.node.append(helper.make_node("Constant", [], ["y"], **attribute))
    for graph in load(model), load(to_model(load(model))):
        assert graph.nodes == ()
        assert_array_equal(graph.weights["y"].value, wanted, strict=True)


def test_sparse_initializers_are_weights_and_their_indices_are_checked():
    model = make("g () => (y) {}")
    model.graph.sparse_initializer.append(sparse([0, 3]))
    assert_array_equal(load(model).weights["y"].value, [[5, 0], [0, 7]])
    for indices in [0, 4], [-1, 0], [0], [[0, 2], [0, 0]]:
        model.graph.sparse_initializer[0].CopyFrom(sparse(indices))
        with pytest.raises(ModelError, match="tensor 'y'"):
            load(model)


def test_free_sizes_in_every_spelling():
    model = make("g (float[N, ?, 7, 3] x) => (y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = -1
    graph = load(model)
    assert graph.inputs[0].shape == ("N", None, 7, None)
    assert graph.outputs == (Port("y", None, None),)


def test_a_long_reversed_chain_is_sorted():
    lines = [f"t{i + 1} = Relu(t{i})" for i in reversed(range(5000))]
    graph = load(make(f"g (float[1] t0) => (float[1] t5000) {{ {' '.join(lines)} }}"))
    assert [node.inputs for node in graph.nodes] == [(f"t{i}",) for i in range(5000)]


def test_captured_names_are_inputs_and_are_not_saved_as_such():
    graph = load(make(BRANCHES, w=normal(2)))
    assert [node.op for node in graph.nodes] == ["Relu", "If"]
    assert graph.nodes[1].inputs == ("flag", "flag", "late", "w", "x")
    onnx.checker.check_model(to_model(graph), full_check=True)


@pytest.mark.parametrize("opset", [17, 16])
def test_local_functions_are_inlined(opset):
    text = f"""g (float[2] x) => (float[2] y) {{ y = own.Twice<slope = 0.5>(x) }}
    <domain: "own", opset_import: ["": {opset}]>
    Once<slope>(a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}
    <domain: "own", opset_import: ["own": 1]>
    Twice<slope>(a) => (c) {{
        b = own.Once<slope: float = @slope>(a)
        c = own.Once<slope = 0.25>(b)
    }}"""
    model = make(text)
    nodes = [(node.op, node.attributes) for node in load(model).nodes]
    assert nodes == [("LeakyRelu", {"alpha": 0.5}), ("LeakyRelu", {"alpha": 0.25})]
    assert model == make(text)
    model.functions[0].opset_import[0].version = 6
    with pytest.raises(ModelError, match="'Once' uses LeakyRelu of opset 6"):
        load(model)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{ a = Add(x, y) y = Relu(a) }", "cycle: Add node 'a' -> Relu node 'y' -> Add"),
        ("{ y = Relu(y) }", "cycle"),
        ("{ y = Add(x, lost) }", "Add node 'y' reads 'lost', which nothing defines"),
        ("{ y = Relu(x) y = Neg(x) }", "Neg node .* defines 'y', which is already"),
        ("{ x = Constant<value_int = 1>() y = Neg(x) }", "defines 'x', which is already"),
        ("{ a = Relu(x) }", "nothing defines the output 'y'"),
        ("{ y = Constant() }", "Constant node 'y' must have one value"),
        ("{ y = other.Relu(x) }", "domain 'other'"),
        ("<float w = {1}, float w = {2}> { y = Add(x, w) }", "'w' is defined twice"),
        ("<float[3] w = {1, 2}> { y = Add(x, w) }", "cannot read tensor 'w'"),
        ("<float[-1] w = {1, 2}> { y = Add(x, w) }", "negative size"),
        ("<float[99999999999] w = {1}> { y = Add(x, w) }", "cannot read tensor 'w'"),
        (
            '{ y = own.F(x) } <domain: "own", opset_import: ["own": 1]> F(a) => (b) {b = own.F(a)}',
            "function 'F' calls itself",
        ),
    ],
)
def test_inconsistent_graphs(body, message):
    with pytest.raises(ModelError, match=message):
        load(make(f"g (float[2] x) => (float[2] y) {body}"))


def test_opsets_whose_meaning_is_unknown_are_refused():
    text = "g (float[2] x) => (float[2] y) { y = Add(x, x) }"
    with pytest.raises(ModelError, match=r"Add node 'y' is of opset 6.*version_converter"):
        load(make(text, opset=6))
    with pytest.raises(ModelError, match="opset 999"):
        load(make(text, opset=999))
    assert load(make(text.replace("Add(x, x)", "Relu(x)"), opset=6)).nodes[0].opset == 6


def test_truncated_and_wrong_files(tmp_path):
    data = make("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=normal(2))
    del data.opset_import[1]
    data = data.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ModelError, match="truncated"):
            load(data[:length])
    np.save(tmp_path / "array.npy", normal(5))
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    for path in tmp_path.iterdir():
        with pytest.raises(ModelError, match=f"{path.name} is not an ONNX model"):
            load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="not int"):
        load(0)


def test_any_damaged_byte_loads_or_is_a_model_error():
    data = make(BRANCHES, w=normal(2)).SerializeToString()
    refused = 0
    for position in range(len(data)):
        for flip in 0x01, 0x08, 0x80:
            damaged = bytearray(data)
            damaged[position] ^= flip
            try:
                graph = load(damaged)
            except ModelError:
                refused += 1
            else:
                names = (name for n in graph.nodes for name in (n.op, n.name, *n.inputs))
                assert all(type(name) is str for name in names)
    assert refused > len(data)


@pytest.fixture
def external(tmp_path):
    """Saves the classifier with its weights in `folder/data`, and changes what it says of them."""
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(classifier(), path, save_as_external_data=True, location="data", size_threshold=0)

    def rewrite(**changes):
        model = onnx.load(path, load_external_data=False)
        for tensor in model.graph.initializer:
            for entry in tensor.external_data:
                entry.value = str(changes.get(entry.key, entry.value))
        path.write_bytes(model.SerializeToString())
        return path

    return rewrite


def test_external_data_is_copied_at_load(external, monkeypatch):
    path = external()
    monkeypatch.chdir(path.parent)
    graph = load(path.name)
    path.with_name("data").write_bytes(b"")
    assert_same_weights(graph, classifier())
    with pytest.raises(ModelError, match="'data' is truncated"):
        load(path)


def test_external_data_in_constants_and_subgraphs(tmp_path):
    model, path = make(BRANCHES), tmp_path / "model.onnx"
    value = numpy_helper.from_array(normal(2), "w")
    model.graph.node.append(helper.make_node("Constant", [], ["w"], value=value))
    own = model.graph.node[0].attribute[1].g.initializer[0]
    own.CopyFrom(numpy_helper.from_array(np.float32([3, 4]), "own"))
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert own.external_data
    graph = load(path)
    assert_array_equal(graph.weights["w"].value, normal(2))
    inner = graph.nodes[1].attributes["else_branch"].initializer[0]
    assert_array_equal(numpy_helper.to_array(inner), [3, 4])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"location": "absent"}, "'absent' is missing"),
        ({"location": "."}, "is missing"),
        ({"location": "a\0b"}, "tensor 'w1'"),
        ({"offset": -1}, "at offset -1"),
        ({"offset": 10**30}, "truncated"),
        ({"offset": "start"}, "tensor 'w1'"),
        ({"length": 10**15}, "cannot be 1000000000000000 bytes"),
        ({"length": 4}, "tensor 'w1'"),
    ],
)
def test_wrong_external_data(external, changes, message):
    with pytest.raises(ModelError, match=message):
        load(external(**changes))


def test_external_data_needs_the_models_path(external, monkeypatch):
    path = external()
    monkeypatch.chdir(path.parent)
    with pytest.raises(ModelError, match="load the model by its path"):
        load(path.read_bytes())


@posix
def test_external_data_cannot_leave_the_folder(external, tmp_path):
    folder = tmp_path / "folder"
    outside = (folder / "data").rename(tmp_path / "folder-data")
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in "../folder-data", outside, "link", "up/folder-data":
        with pytest.raises(ModelError, match="must lie in the model's folder"):
            load(external(location=location))
    os.mkfifo(folder / "pipe")
    with pytest.raises(ModelError, match="is missing"):
        load(external(location="pipe"))


@posix
def test_a_download_cache_may_link_the_model_and_its_data(external, tmp_path):
    for file in external().parent.iterdir():
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    assert_same_weights(load(tmp_path / "snapshot" / "model.onnx"), classifier())


def test_saving_keeps_the_model(tmp_path):
    model = classifier()
    model.producer_name, model.model_version, model.doc_string = "someone", 3, "text"
    model.graph.doc_string = "more text"
    helper.set_model_props(model, {"labels": "cat\ndog"})
    model.graph.input.append(helper.make_tensor_value_info("w3", 1, ["classes", 16]))
    model.graph.input.append(helper.make_tensor_sequence_value_info("list", 1, [2]))
    for node in model.graph.node:
        node.name = node.output[0]
    save(load(model), tmp_path / "model.onnx")
    saved = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(saved, full_check=True)
    for one in model, saved:
        one.graph.input.sort(key=lambda value: value.name)
    assert onnx.printer.to_text(saved) == onnx.printer.to_text(model)
    assert saved.graph.doc_string == "more text"


def test_a_model_too_large_for_one_file_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_MODEL_BYTES", 5000)
    path, feeds = tmp_path / "model.onnx", {"x": normal(1, 3, 8, 8)}
    for _ in range(2):
        save(load(classifier()), path)
    assert {file.name for file in tmp_path.iterdir()} == {"model.onnx", "model.onnx.data"}
    assert path.stat().st_size < 5000
    assert_same_weights(load(path), classifier())
    assert_array_equal(peer(path).run(None, feeds), peer(classifier()).run(None, feeds))


@pytest.mark.parametrize("limit", [5000, writer.MAX_MODEL_BYTES])
def test_a_failed_save_leaves_the_old_files(tmp_path, monkeypatch, limit):
    def full(_):
        raise OSError("no space left")

    monkeypatch.setattr(writer, "MAX_MODEL_BYTES", limit)
    save(load(classifier()), tmp_path / "model.onnx")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        save(load(classifier(w1=normal(16, 3, 3, 3, seed=9))), tmp_path / "model.onnx")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    with pytest.raises(FileNotFoundError, match=r"absent.model\.onnx"):
        save(load(classifier()), tmp_path / "absent" / "model.onnx")


@posix
def test_a_whole_write_keeps_modes_links_and_pipes(tmp_path):
    file, link, pipe = (tmp_path / name for name in ("file", "link", "pipe"))
    file.touch(0o600)
    link.symlink_to(file)
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for path in link, pipe:
            with write_whole(path) as out:
                out.write(b"new")
        assert reader.read() == file.read_bytes() == b"new"
    assert link.is_symlink()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
