"""A classifier's likeliest classes, and files of class names."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from faltung.cli.images import Array


def read_labels(path: Path) -> list[str]:
    """Names from a text file with one a line, or from JSON: a list, or a map from indices."""
    text = path.read_text("utf-8-sig")
    if path.suffix.lower() != ".json":
        return [line.strip() for line in text.rstrip().splitlines()]
    names = json.loads(text)
    if isinstance(names, dict):
        names = names.get("id2label", names)  # As in a Hugging Face config.json.
    if isinstance(names, dict) and set(names) == set(map(str, range(len(names)))):
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list):
        raise ValueError("it holds neither a list of names nor a map from 0, 1, 2... to names")
    return [" ".join(map(str, name)) if isinstance(name, list) else str(name) for name in names]


def top_classes(y: Array, count: int, labels: Sequence[str] | None) -> list[dict[str, Any]]:
    """The best classes of each sample, or none unless `y` is a finite score for each class.

    Scores go through a softmax unless they are probabilities already.
    """
    y = y[None] if y.ndim == 1 else y
    classes = np.size(y, 1) if y.ndim else 0
    if y.dtype.kind != "f" or classes < 2 or any(size != 1 for size in y.shape[2:]):
        return []
    scores = y.reshape(y.shape[:2]).astype(np.float64)
    if not np.isfinite(scores).all():
        return []
    shares = scores
    if (scores < 0).any() or not np.allclose(scores.sum(axis=1), 1, atol=1e-2):
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        shares /= shares.sum(axis=1, keepdims=True)
    fitting = labels if labels is not None and len(labels) == classes else None
    return [
        {
            "sample": sample,
            "index": int(index),
            "label": fitting[index] if fitting else None,
            "score": float(row[index]),
            "probability": float(shares[sample, index]),
        }
        for sample, row in enumerate(scores)
        for index in np.argsort(-row, kind="stable")[:count]
    ]
