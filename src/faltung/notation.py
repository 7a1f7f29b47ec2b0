"""One short string for a workload, shared by the command line, reports and `explain`.

`1x64x56x56,k128,3x3,s2,p1,d2,g4` is the input as NxCxHxW and then, in any order, the output
channels, kernel, stride, padding, dilation and groups. Only the input and the kernel are required;
the output channels default to the input's. `s2x1` gives height and width their own values, and
`p0:1` pads by 0 before and 1 after.
"""

from __future__ import annotations

import re

from faltung.workload import Axis, Workload

EXAMPLE = "1x64x56x56,k128,3x3,s2,p1"

_COUNT = "[0-9]{1,18}"
_PADDING = f"-?{_COUNT}(?::-?{_COUNT})?"
_INPUT = re.compile("x".join([f"({_COUNT})"] * 4))
_FIELD = re.compile(
    f"(?P<kernel>{_COUNT}x{_COUNT})"
    f"|k(?P<outputs>{_COUNT})"
    f"|s(?P<stride>{_COUNT}(?:x{_COUNT})?)"
    f"|p(?P<padding>{_PADDING}(?:x{_PADDING})?)"
    f"|d(?P<dilation>{_COUNT}(?:x{_COUNT})?)"
    f"|g(?P<groups>{_COUNT})"
)


def parse_workload(text: str) -> Workload:
    """Read a workload. Raises ValueError for bad syntax or impossible sizes."""
    head, *parts = (part.strip() for part in text.split(","))
    if not (shape := _INPUT.fullmatch(head)):
        raise ValueError(f"{text!r} does not start with an input's NxCxHxW, as in {EXAMPLE}")
    batch, channels, height, width = map(int, shape.groups())

    fields: dict[str, str] = {}
    for part in parts:
        if not (match := _FIELD.fullmatch(part)):
            raise ValueError(f"{part!r} in {text!r} is none of k128, 3x3, s2, p1, d2 or g4")
        name = str(match.lastgroup)
        if name in fields:
            raise ValueError(f"{text!r} gives the {name} twice")
        fields[name] = match[name]
    if "kernel" not in fields:
        raise ValueError(f"{text!r} needs a kernel size, as in {EXAMPLE}")

    def axis(size: int, side: int) -> Axis:
        kernel, stride, dilation = (
            int(fields.get(name, "1").split("x")[side]) for name in ("kernel", "stride", "dilation")
        )
        padding = fields.get("padding", "0").split("x")[side].split(":")
        return Axis(size, kernel, stride, dilation, int(padding[0]), int(padding[-1]))

    outputs, groups = int(fields.get("outputs", channels)), int(fields.get("groups", 1))
    return Workload(batch, channels, outputs, groups, axis(height, 0), axis(width, -1))


def format_workload(workload: Workload) -> str:
    """Write a workload so that `parse_workload` returns an equal one."""
    height, width = workload.height, workload.width
    optional = (
        ("s", _pair(height.stride, width.stride), "1"),
        ("p", _pair(*(_pair(axis.before, axis.after, ":") for axis in (height, width))), "0"),
        ("d", _pair(height.dilation, width.dilation), "1"),
        ("g", str(workload.groups), "1"),
    )
    return (
        f"{workload.batch}x{workload.in_channels}x{height.size}x{width.size}"
        f",k{workload.out_channels},{height.kernel}x{width.kernel}"
    ) + "".join(f",{letter}{value}" for letter, value, default in optional if value != default)


def _pair(first: object, second: object, separator: str = "x") -> str:
    return str(first) if first == second else f"{first}{separator}{second}"
