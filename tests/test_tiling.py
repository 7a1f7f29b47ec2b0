import json

import dask.array as da
import distributed
import numpy as np
import psutil
import pytest
import zarr
from field_graphs import FieldGraph
from helpers import assert_close, normal
from network_helpers import make
from PIL import Image

import faltung as fl
from faltung.bench.tiled import small_unet
from faltung.cli import main
from faltung.tiling import lazy, plan_tiling

BOUND = 1e-4


def load(body, port="float[N, 4, H, W]", outputs="float[] y", **weights):
    return fl.load(make(f"g ({port} x) => ({outputs}) {{ {body} }}", 19, **weights))


def blur(port="float[N, 4, H, W]"):
    return load("y = Conv<pads = [1, 1, 1, 1]>(x, w)", port, w=normal(4, 4, 3, 3))


def assert_tiles(net, x, tile, least=4):
    """Several windows give what one pass does."""
    counts = []
    y = net.run_tiled(x, tile, progress=lambda *count: counts.append(count))
    assert counts[-1] == (len(counts), len(counts))
    assert len(counts) >= least
    assert y.dtype == net(x).dtype
    assert_close(y, net(x), BOUND)


def test_a_unet_needs_one_plan():
    net, x = fl.Network(small_unet(4, (16, 16, 16, 16))), normal(1, 4, 520, 776)
    y = net.run_tiled(x, tile=96)
    route = net._engine._route(("x",), (net.outputs[0].name,))
    assert route.segments[0].cache_info().misses == 1
    assert_close(y, net(x), BOUND)


@pytest.mark.parametrize("seed", range(27))
def test_random_graphs_at_any_size(seed):
    net = fl.load(FieldGraph(seed, mirrors=seed % 2).model, algorithm="direct")
    x = normal(1 + seed % 2, 4, 83 + seed, 130 - seed)
    for tile in 7 + seed, (30, 1000):
        assert_tiles(net, x, tile, least=2)


def test_mirrored_padding_wider_than_the_tile():
    assert_tiles(
        load('y = Pad<mode = "reflect">(x, p)', p=[0, 0, 9, 9] * 2), normal(1, 4, 60, 60), 2
    )


def test_the_declared_size_is_ignored_and_small_images_work():
    for shape in (2, 4, 37, 41), (1, 4, 1, 2):
        x = normal(*shape)
        assert_close(blur("float[1, 4, 16, 16]").run_tiled(x, 16), blur()(x), BOUND)


def test_bytes_in_and_classes_out_with_channels_last():
    body = """a = Transpose<perm = [0, 3, 1, 2]>(x)  b = Cast<to = 1>(a)
              c = Conv<pads = [1, 1, 1, 1]>(b, w)  y = ArgMax<axis = 1, keepdims = 0>(c)"""
    net = load(body, "uint8[N, H, W, 4]", "int64[] y", w=normal(4, 4, 3, 3).round())
    net = fl.Network(net.graph, algorithm="direct")
    assert_tiles(net, np.random.default_rng(0).integers(0, 256, (1, 40, 50, 4), np.uint8), 16)


def two_outputs():
    body = "y = Conv(x, w)  z = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(y)"
    return load(body, outputs="float[] y, float[] z", w=normal(4, 4, 3, 3))


def test_several_outputs_and_inner_tensors():
    net, x = two_outputs(), normal(1, 4, 46, 53)
    for actual, wanted in zip(net.run_tiled(x, 16), net(x), strict=True):
        assert_close(actual, wanted, BOUND)
    assert_close(net.run_tiled(x, 16, outputs="z"), net(x)[1], BOUND)


@pytest.mark.parametrize("tile", [8, 512])
@pytest.mark.parametrize(
    "body",
    [
        "[culprit] a = GlobalAveragePool(x)  y = Mul(x, a)",
        "[culprit] y = InstanceNormalization(x, four, four)",
        "[culprit] y = Softmax<axis = 3>(x)",
        "[culprit] y = CumSum(x, axis)",
        '[culprit] y = Pad<mode = "wrap">(x, pads)',
        (
            '[culprit] y = Resize<mode = "cubic", coordinate_transformation_mode = "align_corners">'
            "(x, , twice)"
        ),
        "[culprit] y = Resize(x, , , sizes)",
        "[culprit] y = Add(x, positions)",
        "[culprit] y = Reshape(x, sizes)",
        "[culprit] y = Slice(x, zeros, sizes)",
        "[culprit] y = Concat<axis = 2>(x, x)",
        "[culprit] y = Flatten(x)",
        "a = Size(x)  b = Cast<to = 1>(a)  [culprit] y = Div(x, b)",
        "[culprit] a = RandomNormalLike(x)  y = Add(x, a)",
    ],
)
def test_refusals_name_the_layer(body, tile):
    weights = {
        "four": normal(4),
        "axis": np.int64(2),
        "pads": [0, 0, 1, 1] * 2,
        "twice": np.float32([1, 1, 2, 2]),
        "sizes": [1, 4, 32, 32],
        "zeros": [0] * 4,
        "positions": normal(32, 32),
    }
    with pytest.raises(fl.TilingError, match="'culprit'"):
        load(body, **weights).run_tiled(normal(1, 4, 32, 32), tile)


def test_bad_arguments(tmp_path):
    net, x = blur(), normal(1, 4, 20, 20)
    np.save(path := tmp_path / "x.npy", x)
    stored = zarr.create_array(tmp_path / "x.zarr", data=x)
    for error, message, arguments in [
        (ValueError, "tile must be at least 1", (x, 0)),
        (ValueError, "does not suit", (x[0], 8)),
        (ValueError, "need 4 channels", (x[:, :3], 8)),
        (TypeError, "must be float32", (x.astype(np.uint8), 8)),
        (ValueError, "out must have shape", (x, 8, x[:, :2].copy())),
        (TypeError, "cannot hold", (x, 8, np.empty(x.shape, int))),
        (ValueError, "overlap", (x, 8, x)),
        (ValueError, "overlap", (np.load(path, "r"), 8, np.load(path, "r+"))),
        (ValueError, "overlap", (stored, 8, zarr.open_array(tmp_path / "x.zarr"))),
        (ValueError, "lazy", (da.from_array(x), 8, x.copy())),
    ]:
        with pytest.raises(error, match=message):
            net.run_tiled(*arguments)


@pytest.mark.skipif(psutil.WINDOWS, reason="Windows trims mapped pages by itself")
def test_mapped_pages_do_not_pile_up(tmp_path):
    net, shape, process = blur(), (1, 4, 8192, 512), psutil.Process()
    image, out = (np.memmap(tmp_path / n, np.float32, "w+", shape=shape) for n in ("x", "y"))
    image[0, :, -5:, :5] = normal(4, 5, 5)
    resident = []
    net.run_tiled(image, 512, out, progress=lambda *_: resident.append(process.memory_info().rss))
    assert max(resident) - resident[1] < image.nbytes / 2
    written = np.memmap(tmp_path / "y", np.float32, "r", shape=shape)
    assert_close(written[..., -6:, :6], net(image[..., -6:, :6]), BOUND)


def test_changes_to_a_private_mapping_survive(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((1, 4, 30, 30), np.float32))
    image = np.load(tmp_path / "x.npy", "c")
    image[:] = x = normal(1, 4, 30, 30)
    assert_close(blur().run_tiled(image, 8), blur()(x), BOUND)


def test_dask_is_lazy_and_keeps_the_weights_of_the_call():
    net, x, reads = two_outputs(), normal(2, 4, 46, 53), []
    source = da.from_array(x, chunks=(1, 3, 20, 17))
    source = source.map_blocks(lambda block: reads.append(1) or block, meta=x[:0, :0, :0, :0])
    results, wanted = net.run_tiled(source, 16), net(x)
    net.weights["w"] = -net.weights["w"]
    assert not reads
    for actual, y in zip(da.compute(*results), wanted, strict=True):
        assert_close(actual, y, BOUND)
    assert len(reads) == source.npartitions


def test_each_worker_process_loads_and_plans_once():
    def plans():
        routes = [c._engine._route(("x",), ("y",)) for c in lazy._loaded.values()]
        return [route.segments[0].cache_info().misses for route in routes]

    net, x = blur(), normal(1, 4, 160, 160)
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        y = net.run_tiled(da.from_array(x, chunks=50), 32)
        for worker in cluster.scheduler_info["workers"]:  # Each takes all the windows in turn.
            copy = net.run_tiled(da.from_array(x, chunks=50, name=worker), 32)
            client.compute(copy, workers=[worker], sync=True)
        assert_close(y.compute(), net(x), BOUND)
        assert list(client.run(plans).values()) == [[1], [1]]


def test_windows_are_even_and_near_the_tile():
    graph = small_unet(3)
    tiling = plan_tiling(graph, (1, 3, 16000, 1200), (512, 512), [graph.outputs[0].name])
    assert tuple(map(len, tiling.starts)) == (32, 3)
    assert tiling.size[0] <= 512 + 112
    assert tiling.size[1] <= 400 + 112


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blur("float[1, 4, 16, 16]").save("model.onnx")
    np.save("x.npy", normal(4, 40, 50))
    return lambda *words: (
        main(["run", "model.onnx", "--tile", "16", *words]),
        *capsys.readouterr(),
    )


def test_the_command_streams_npy_and_zarr(run, tmp_path):
    assert run("x.npy", "-o", "y.zarr")[0] == 0
    status, out, _ = run("y.zarr", "-o", "z.npy", "--json")
    assert (status, json.loads(out)["windows"]) == (0, 9)
    y = blur()(np.load("x.npy")[None])
    assert_close(zarr.open_array("y.zarr")[:], y, BOUND)
    assert_close(np.load("z.npy"), blur()(y), BOUND)
    assert len(list(tmp_path.iterdir())) == 4


def test_the_command_keeps_a_pictures_size(run):
    Image.new("RGB", (50, 40)).save("a.png")
    assert run("a.png", "-o", "b.png")[0] == 0
    with Image.open("b.png") as picture:
        assert picture.size == (50, 40)


def test_the_command_leaves_nothing_after_a_mistake(run, tmp_path):
    np.save("bytes.npy", np.zeros((4, 40, 50), np.uint8))
    for words in (
        ["x.npy"],
        ["x.npy", "-o", "x.npy"],
        *(["bytes.npy", "-o", f"y.{s}"] for s in ("npy", "zarr")),
    ):
        status, out, err = run(*words)
        assert (status, out, err.count("\n")) == (1, "", 1)
    assert len(list(tmp_path.iterdir())) == 3


def test_the_benchmark(capsys):
    assert main(["bench", "tiled", "--shape", "1x3x64x640", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)["tiled"]
    assert report["windows"] == 2
    assert report["error"] < BOUND
