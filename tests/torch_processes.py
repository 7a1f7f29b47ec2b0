"""Scenarios that start processes, each run in a new interpreter: `SCENARIO FOLDER`."""

import copy
import multiprocessing
import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch_helpers import assert_close, randn

from faltung.torch import accelerate

torch.manual_seed(0)
MODEL = nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), nn.Tanh(), nn.Conv2d(6, 4, 3, padding=1))
ORACLE = copy.deepcopy(MODEL).double()
X = randn(4, 4, 32, 32)
accelerate(MODEL)


def in_children(function, *argument_lists):
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=function, args=a, daemon=True) for a in argument_lists]
    for child in children:
        child.start()
    for child in children:
        child.join(90)
    assert [child.exitcode for child in children] == [0] * len(children)


def train_half(rank, folder):
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    for model, x in (
        (nn.parallel.DistributedDataParallel(MODEL), X.chunk(2)[rank]),
        (ORACLE, X.double()),
    ):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    for ours, theirs in zip(MODEL.parameters(), ORACLE.parameters(), strict=True):
        assert_close(ours, theirs)
    distributed.destroy_process_group()


def run_distributed(folder):
    """Two processes with half the batch each take the steps of one with all of it."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    in_children(train_half, (0, folder), (1, folder))


@torch.no_grad()
def convolve(images):
    return MODEL(torch.stack(images))


def run_loader(_):
    """Workers that are forked after the parent has used its threads convolve too."""
    torch.set_num_threads(2)
    expected = convolve(list(X)).chunk(2)
    loader = torch.utils.data.DataLoader(list(X), 2, num_workers=2, collate_fn=convolve, timeout=90)
    for y, same in zip(loader, expected, strict=True):
        assert_close(y, same.double())
        MODEL(y).sum().backward()


def run_fork(_):
    """A child that keeps two threads does not wait for the parent's OpenMP workers."""
    torch.set_num_threads(2)
    expected = MODEL[0](X).tolist()
    in_children(lambda: sys.exit(MODEL[0](X).tolist() != expected), ())


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](Path(sys.argv[2]))
