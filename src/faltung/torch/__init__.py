"""Faltung in PyTorch: operators with autograd, `accelerate`, and a `torch.compile` backend."""

from faltung import extras

with extras.explaining():
    from faltung.torch.functional import conv2d, conv_transpose2d
    from faltung.torch.modules import Conv2d, ConvTranspose2d, accelerate

__all__ = ["Conv2d", "ConvTranspose2d", "accelerate", "conv2d", "conv_transpose2d"]
