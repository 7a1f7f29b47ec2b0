"""Check the options that say how a convolution runs and what follows it."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from faltung.activations import ACTIVATIONS
from faltung.conv.arrays import Array, TensorLike, per_channel
from faltung.conv.geometry import Geometry, integer, text
from faltung.cpu.jit.target import Target, host
from faltung.cpu.machine import thread_count
from faltung.schedule import ALGORITHMS

DEVICES = ("cpu", "webgpu")


class LayerOptions(NamedTuple):
    """The checked options that are not arrays. They hold nothing of this machine."""

    geometry: Geometry
    activation: str | None
    algorithm: str
    threads: int | None
    device: str

    @classmethod
    def parse(
        cls,
        geometry: Geometry,
        activation: str | None,
        algorithm: str,
        threads: int | None,
        device: str,
    ) -> LayerOptions:
        """Check the options as a caller wrote them."""
        return cls(
            geometry,
            None if activation is None else one_of(activation, "activation", ACTIVATIONS),
            one_of(algorithm, "algorithm", ALGORITHMS),
            None if threads is None else integer(threads, "threads", least=1),
            one_of(device, "device", DEVICES),
        )

    def describe(self, w_shape: tuple[int, ...]) -> str:
        """A layer with these options and weights, in one line."""
        (stride, padding, dilation, groups, layout, weights), activation, *_ = self
        return (
            f"{weights.letters} {w_shape} on {layout.letters}, {stride=}, {padding=}, "
            f"{dilation=}, {groups=}, {activation=}"
        )

    def machine(self) -> Machine:
        """What these options and the environment now say about where to run."""
        return Machine(host(), thread_count(self.threads))

    def slopes(self, alpha: TensorLike | None, channels: int) -> Array | None:
        """The activation's `alpha` for each output channel, or None if it takes none."""
        default = None if self.activation is None else ACTIVATIONS[self.activation].default_alpha
        if default is not None:
            return per_channel(default if alpha is None else alpha, "alpha", channels, scalar=True)
        if alpha is not None:
            raise ValueError(f"alpha has no meaning for activation={self.activation!r}")
        return None


class Machine(NamedTuple):
    """The instruction set and the number of threads to plan for."""

    target: Target
    threads: int


def one_of(value: object, name: str, choices: Collection[str]) -> str:
    """Check for one of a few names."""
    if (choice := text(value, name)) not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return choice
