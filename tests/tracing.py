"""A NumPy interpreter of traces, which shows what a rule's primitives mean without any kernel."""

import numpy as np

from faltung import reference
from faltung.graph import cold, primitives
from faltung.graph.constants import Constant
from faltung.graph.segments import needed, parameters, trace_segment
from faltung.graph.trace import Tensor


def _positions(axis):
    """[output, tap] -> position in the input."""
    starts = np.arange(axis.output) * axis.stride - axis.before
    return starts[:, None] + np.arange(axis.kernel) * axis.dilation


def _conv(p, x, w):
    y = reference.conv2d(p.workload, x.transpose(0, 2, 3, 1), w.transpose(0, 2, 3, 1))
    return y.transpose(0, 3, 1, 2)


def _conv_transpose(p, x, w):
    work = p.workload
    rows, columns = (
        _positions(a)[..., None] == np.arange(a.size) for a in (work.height, work.width)
    )
    x = x.reshape(len(x), work.groups, work.group_outputs, *x.shape[2:])
    w = w.reshape(work.groups, work.group_outputs, *w.shape[1:])
    y = np.einsum("ngcij,gcmkl,ikh,jlw->ngmhw", x, w, rows * 1.0, columns * 1.0, optimize=True)
    return y.reshape(p.shape())


def _pool(p, x):
    for axis, (before, after) in ((p.height, p.counted[:2]), (p.width, p.counted[2:])):
        at = _positions(axis)
        inside, taps = (at >= 0) & (at < axis.size), x.swapaxes(2, 3).take(at, 3, mode="clip")
        assert inside.any(1).all()
        if p.kind == "max":
            x = np.where(inside, taps, -np.inf).max(-1)
        else:
            x = (taps * inside).sum(-1) / ((at >= -before) & (at < axis.size + after)).sum(-1)
    return x


def _resample(p, x):
    for indices, weights, *_ in (p.height, p.width):
        assert indices.min() >= 0
        assert indices.shape[1] > 1 or (weights == 1).all()
        x = (x.swapaxes(2, 3)[..., indices] * weights).sum(-1)
    return x


_MEANINGS = {
    primitives.Conv: _conv,
    primitives.ConvTranspose: _conv_transpose,
    primitives.Pool: _pool,
    primitives.Resample: _resample,
}


def _value(values, tensor):
    return tensor.constant.value if tensor.constant else values[tensor]


def _execute(call, values):
    arrays, p = [_value(values, x) for x in call.inputs], call.primitive
    with np.errstate(all="ignore"):
        y = _MEANINGS[type(p)](p, *arrays) if type(p) in _MEANINGS else p(*arrays)
    assert y.shape == call.output.shape
    values[call.output] = y.astype(call.output.dtype)


def interpret(graph, feeds):
    """The graph's outputs, and the segments that gave them."""
    outputs = [port.name for port in graph.outputs]
    nodes = needed(graph, outputs)
    known, arrays, segments, start = parameters(nodes, graph.weights), dict(feeds), [], 0
    while not segments or segments[-1].cold or start < len(nodes):
        live = {
            name: Tensor.of(Constant.of(a)) if name in known else Tensor(a.shape, a.dtype)
            for name, a in arrays.items()
        }
        values = {live[name]: array for name, array in arrays.items()}
        segments.append(segment := trace_segment(graph, nodes, start, live, outputs))
        for call in segment.calls:
            _execute(call, values)
        arrays, start = {name: _value(values, x) for name, x in segment.live.items()}, segment.stop
        if node := segment.cold:
            weights = {name: weight.value for name, weight in graph.weights.items()}
            arrays.update(zip(node.outputs, cold.evaluate(node, weights | arrays), strict=True))
    return [arrays[name] for name in outputs], segments
