"""Batches of matrix products whose right factor is new on every run."""

from __future__ import annotations

from faltung.cpu.jit.builder import Builder
from faltung.cpu.jit.values import Pointer
from faltung.cpu.kernels.addresses import PixelTable, Source, each_row
from faltung.cpu.kernels.direct import convolve
from faltung.cpu.kernels.epilogue import Epilogue, pixel_tensors
from faltung.cpu.kernels.packing import Filter, packer
from faltung.cpu.kernels.product import Product
from faltung.cpu.linkage import Region, Span, Tensor


def matmul(
    k: Builder,
    region: Region,
    *,
    source: Source,
    b: Tensor,
    y: Tensor,
    epilogue: Epilogue[Tensor],
    product: Product,
    block: Pointer,
) -> None:
    """`y[i, j] = epilogue(x[i, j] @ b[i, j])`: a 1x1 convolution with new weights for each row."""
    one, zero = k.index(1), k.index(0)
    for image, row in each_row(k, region):
        table = PixelTable(k, product.table, product.capacity, source, pixel_tensors(y, epilogue))
        table.add_region(region._replace(images=Span(image, image + 1), rows=Span(row, row + 1)))
        shape, strides = (
            (b.shape[3], one, one, b.shape[2]),
            (b.strides[3], zero, zero, b.strides[2]),
        )
        weights = Filter(Tensor(b.at(image, row), shape, strides), b.shape[3], zero)
        fetch, count = packer(k, weights, product.tile, block), table.close(product.tile.rows)
        convolve(k, region.channels, table, product, epilogue, fetch, count)
