"""The largest models that are read. Each check comes before the work that it bounds."""

from __future__ import annotations

from pathlib import Path

from faltung.graph.model import ModelError

# Protocol Buffers cannot hold 2 GiB.
MAX_MODEL_BYTES = (1 << 31) - 1
# Text is parsed in Python, and so far more slowly.
MAX_TEXT_BYTES = 16 << 20
MAX_NODES = 200_000
# A subgraph is three messages deep, and Protocol Buffers parses 100 levels.
MAX_NESTING = 30


def check_bytes(count: int, what: object, limit: int = MAX_MODEL_BYTES) -> None:
    """Refuse a model of too many bytes."""
    if count > limit:
        raise ModelError(f"{what} is too large: it has {count:,} bytes, and the limit is {limit:,}")


def read_model(path: Path) -> bytes:
    """A binary file's bytes, unless there are too many to parse."""
    check_bytes(path.stat().st_size, path)
    return path.read_bytes()


def check_nodes(count: int) -> None:
    """Refuse a model of too many nodes."""
    if count > MAX_NODES:
        raise ModelError(f"the model is too large: it has more than {MAX_NODES:,} nodes")


def check_nesting(depth: int) -> None:
    """Refuse subgraphs and functions that lie too deeply within each other."""
    if depth > MAX_NESTING:
        raise ModelError(
            f"the model's subgraphs and functions are nested more than {MAX_NESTING} deep"
        )
