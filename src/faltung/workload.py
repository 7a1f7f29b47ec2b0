"""The description of a convolution, and the only place that computes its sizes and padding."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple


class ShapeError(ValueError):
    """Sizes that do not describe a valid operation."""


class Axis(NamedTuple):
    """A sliding window along one axis.

    Output `o` reads the inputs `o * stride + tap * dilation - before`, one for each tap below
    `kernel`. Positions outside `range(size)` are padding. Negative padding crops.
    """

    size: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        """The number of input positions from the first tap to the last."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def output(self) -> int:
        """The number of outputs."""
        return (self.size + self.before + self.after - self.span) // self.stride + 1

    @property
    def padded(self) -> bool:
        """Whether any output reads padding."""
        start, stop = self.window(0, self.output)
        return start < 0 or stop > self.size

    def window(self, start: int, stop: int) -> tuple[int, int]:
        """The range of input positions, padding included, that a range of outputs reads."""
        return start * self.stride - self.before, (stop - 1) * self.stride - self.before + self.span

    def trimmed(self) -> tuple[Axis, int]:
        """The window without the taps at its ends that only read padding, and its first tap."""
        first = max(-(((self.output - 1) * self.stride - self.before) // self.dilation), 0)
        last = min((self.size - 1 + self.before) // self.dilation, self.kernel - 1)
        if first > last:
            return self, 0
        before = self.before - first * self.dilation
        after = self.after - (self.kernel - 1 - last) * self.dilation
        return self._replace(kernel=last + 1 - first, before=before, after=after), first

    def same(self, *, lower: bool = False) -> Axis:
        """Pad for `ceil(size / stride)` outputs. An odd pixel goes last, or first if `lower`."""
        outputs = -(-self.size // self.stride)
        total = max((outputs - 1) * self.stride + self.span - self.size, 0)
        before = (total + lower) // 2
        return self._replace(before=before, after=total - before)


@dataclass(frozen=True, slots=True)
class Workload:
    """A 2-D convolution without its data. Channel counts are totals over the groups."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    height: Axis
    width: Axis

    def __post_init__(self) -> None:
        if self.groups < 1:
            raise ShapeError(f"groups must be at least 1, not {self.groups}")
        if self.batch < 0:
            raise ShapeError(f"the batch cannot be {self.batch}")
        for name, channels in (("input", self.in_channels), ("output", self.out_channels)):
            if channels < 1:
                raise ShapeError(f"a convolution needs at least one {name} channel")
            if channels % self.groups:
                raise ShapeError(
                    f"cannot split {channels} {name} channels into {self.groups} equal groups"
                )
        for name, axis in (("height", self.height), ("width", self.width)):
            for field in ("size", "kernel", "stride", "dilation"):
                if (value := getattr(axis, field)) < 1:
                    raise ShapeError(f"{name}: the {field} must be at least 1, not {value}")
            if axis.output < 1:
                raise ShapeError(
                    f"{name}: the kernel spans {axis.span} pixels, but the padded input has only "
                    f"{axis.size + axis.before + axis.after}"
                )

    def trimmed(self) -> tuple[Workload, tuple[int, int]]:
        """The workload with both axes trimmed, and its first tap."""
        (height, top), (width, left) = self.height.trimmed(), self.width.trimmed()
        if height.kernel * width.kernel == self.taps:
            return self, (0, 0)
        return replace(self, height=height, width=width), (top, left)

    @property
    def group_inputs(self) -> int:
        """Input channels in one group."""
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        """Output channels in one group."""
        return self.out_channels // self.groups

    @property
    def taps(self) -> int:
        """Positions in the kernel."""
        return self.height.kernel * self.width.kernel

    @property
    def pixels(self) -> int:
        """Output pixels in the whole batch."""
        return self.batch * self.height.output * self.width.output

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        """The input's sizes in NHWC order."""
        return self.batch, self.height.size, self.width.size, self.in_channels

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        """The output's sizes in NHWC order."""
        return self.batch, self.height.output, self.width.output, self.out_channels

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        """The weights' sizes in OHWI order, which is to weights what NHWC is to images."""
        return self.out_channels, self.height.kernel, self.width.kernel, self.group_inputs

    @property
    def flops(self) -> int:
        """Multiplications and additions of the direct algorithm."""
        return 2 * self.pixels * self.out_channels * self.group_inputs * self.taps
