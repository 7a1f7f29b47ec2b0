"""Named networks inside PyTorch: a whole step of training, and inference by `torch.compile`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from faltung.bench import networks
from faltung.bench.contest import Contest, Ratio
from faltung.bench.engines import Faltung
from faltung.bench.memory import watched_memory
from faltung.bench.model import Array, Options, Runner, Work
from faltung.bench.network import WholeNetwork
from faltung.bench.networks import Shape
from faltung.bench.race import Entrant, Task
from faltung.bench.store import stored
from faltung.bench.worker import Worker

if TYPE_CHECKING:
    import torch

TOLERANCE = 2e-3


@dataclass(frozen=True)
class TrainingStep:
    """A forward pass, a backward pass and an update by SGD with momentum.

    Where rounding moves a value across the corner of a ReLU or changes the winner of a pooling,
    its gradient changes entirely. So the step that is checked is a `smooth` one, with the same
    convolutions between SiLU and average pooling.
    """

    name: str
    shape: Shape
    smooth: bool = False

    def expected(self) -> list[NDArray[Any]]:
        """The loss and the gradients of the first step, by PyTorch in float64."""

        def fill(folder: Path) -> None:
            import torch

            step = self._runner(self.network(), torch.contiguous_format, torch.float64)
            np.savez(folder / "step.npz", *step.run())

        folder = stored((self, Path(__file__).read_bytes(), networks.sources()), fill)
        with np.load(folder / "step.npz") as arrays:
            return list(arrays.values())

    def to_faltung(self, options: Options) -> Runner:
        import torch

        from faltung.torch import accelerate

        torch.set_num_threads(options.threads)
        return self._runner(accelerate(self.network()), options.memory_format, torch.float32)

    def on_torch(self, options: Options) -> Runner:
        import torch

        return self._runner(self.network(), options.memory_format, torch.float32)

    def network(self) -> torch.nn.Module:
        """A new module in training mode."""
        from faltung.bench.networks import modules

        return modules.module(self.name).train()

    def _runner(
        self, network: torch.nn.Module, memory_format: torch.memory_format, dtype: torch.dtype
    ) -> Runner:
        import torch

        from faltung.bench.networks.smooth import Smooth

        network.to(dtype=dtype, memory_format=memory_format)  # type: ignore[call-overload]
        x = torch.from_numpy(networks.sample(self.name, self.shape))
        x = x.to(dtype=dtype, memory_format=memory_format)
        optimizer = torch.optim.SGD(network.parameters(), lr=1e-4, momentum=0.9)

        def run() -> Sequence[Array]:
            optimizer.zero_grad()
            with Smooth() if self.smooth else nullcontext():
                y = network(x)
            if y.ndim == 2:
                loss = torch.nn.functional.cross_entropy(y, torch.arange(len(y)) % y.shape[1])
            else:
                loss = (y - 1).square().mean()
            torch.autograd.backward(loss)
            optimizer.step()
            if not self.smooth:
                return [loss.detach().numpy()]
            gradients = [p.grad.numpy() for p in network.parameters() if p.grad is not None]
            # A bias before a batch norm has a gradient of zero, so the vectors are judged as one.
            vectors = np.concatenate([g for g in gradients if g.ndim == 1])
            return [loss.detach().numpy(), vectors, *(g for g in gradients if g.ndim > 1)]

        return Runner(run)


def training_task(name: str, shape: Shape | None = None) -> Task:
    """The task of one step, which counts as three forward passes."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    step = TrainingStep(name, shape or networks.describe(name).shape)
    network, label = step.network().to("meta"), f"{name} {'x'.join(map(str, step.shape))}"
    try:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            network(torch.empty(step.shape, device="meta"))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"cannot train {label}: {error}") from error
    checked, flops = replace(step, smooth=True), 3 * counter.get_total_flops()
    return Task(label, flops, checked, step, tolerance=TOLERANCE, turn_seconds=0.25)


def peak_memory(entrant: Entrant, task: Task, time_limit: float) -> int:
    """The most resident bytes during two steps in a new process, above those before the model."""
    with Worker(time_limit) as worker:
        return worker.call(_peak_memory, entrant, task.timed)


def _peak_memory(entrant: Entrant, work: Work) -> int:
    import torch

    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of PyTorch.
    with watched_memory() as samples:
        runner = entrant.engine(entrant.options).prepare(work)
        for _ in range(2):
            runner.run()
    return int(max(samples) - samples[0])


class Compiled(Faltung):
    """A named network's module through `torch.compile`, with its batch norms still in place."""

    freeze: ClassVar[bool] = False

    def prepare(self, model: Work) -> Runner:
        import torch

        from faltung.bench.networks import modules

        assert isinstance(model, WholeNetwork)
        torch.set_num_threads(self.options.threads)
        torch.set_grad_enabled(False)
        # The networks share classes, and PyTorch gives up on a class after a few compilations.
        torch.compiler.config.recompile_limit = 256
        module = modules.module(str(model.name))
        fast = torch.compile(
            module, backend="faltung", dynamic=False, options={"freeze": self.freeze}
        )
        (x,) = map(torch.from_numpy, model.inputs().values())
        return Runner(lambda: [fast(x).numpy()])


class Frozen(Compiled):
    """The same with a snapshot of the weights."""

    freeze = True


def compiled_against_loaded(options: Options) -> Contest:
    """`torch.compile`, with and without `freeze`, against `load` on the exported file."""
    loaded = Entrant("load", Faltung, options)
    compiled = Entrant("frozen", Frozen, options), Entrant("unfrozen", Compiled, options)
    ratios = (Ratio(f"load over {each.name}", loaded.name, (each.name,)) for each in compiled)
    return Contest((*compiled, loaded), tuple(ratios))
