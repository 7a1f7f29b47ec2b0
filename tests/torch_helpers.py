"""Comparisons with PyTorch in float64."""

import torch


def assert_close(actual, expected, tolerance=2e-5):
    """The largest difference is within `tolerance` of the largest expected value."""
    assert actual.shape == expected.shape
    if expected.numel():
        error = (actual.double() - expected).abs().max().item()
        assert error <= tolerance * expected.abs().max().item()


def randn(*shape, dtype=torch.float32, channels_last=False, grad=False):
    """Values that depend only on the shape."""
    x = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))
    return (x.to(memory_format=torch.channels_last) if channels_last else x).requires_grad_(grad)


def operators_of(function, *arguments):
    """The names of the operators that a call runs."""
    with torch.autograd.profiler.profile() as profile:
        function(*arguments)
    return [event.name for event in profile.function_events]
