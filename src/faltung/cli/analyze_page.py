"""An analysis as one HTML page, with no scripts and nothing to fetch. Every name is escaped."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from html import escape

from faltung.analysis import Analysis, TensorInfo

Table = tuple[Sequence[str], Iterable[Sequence[str]], int]
"""Headings, rows, and the number of columns that hold text."""

_WIDTH, _HEIGHT, _GAP = 250, 58, 26
_LONGEST_LINE = 36
_STYLE = """
:root { color-scheme: light dark; font: 14px system-ui, sans-serif }
body { margin: 1.5rem } section { overflow-x: auto; margin-bottom: 2rem }
table { border-collapse: collapse; white-space: nowrap; font-variant-numeric: tabular-nums }
th, td { padding: 2px 10px; text-align: left; border-bottom: 1px solid #8884 }
.figure { text-align: right }
svg text { fill: CanvasText; font: 11px ui-monospace, monospace } svg .name { font-weight: bold }
.box { fill: Canvas; stroke: #888 } .misfit { stroke: #d33; stroke-width: 2 }
.cost { fill: #f90; opacity: .4 } path { fill: none; stroke: #888 }
"""


def count(number: int) -> str:
    """Such as `950`, `34.9k` or `1.45G`."""
    for power, prefix in (12, "T"), (9, "G"), (6, "M"), (3, "k"):
        if number >= 0.9995 * 10**power:
            return f"{number / 10**power:.3g}{prefix}"
    return str(number)


def _places(analysis: Analysis) -> dict[str, tuple[int, int]]:
    """Each box's corner. It lies below its inputs, in a column that no longer edge passes down."""
    rows: dict[str, int] = {}
    last_use: dict[str, int] = {}
    for name, info in analysis.items():
        rows[name] = last_use[name] = 1 + max((rows[x] for x in info.inputs), default=-1)
        for source in info.inputs:
            last_use[source] = max(last_use[source], rows[name] - 1)
    busy_until: list[int] = []
    places = {}
    for name in sorted(rows, key=rows.__getitem__):
        free = (column for column, row in enumerate(busy_until) if row < rows[name])
        column = next(free, len(busy_until))
        busy_until[column : column + 1] = [last_use[name]]
        places[name] = 2 + column * (_WIDTH + _GAP), 2 + rows[name] * (_HEIGHT + _GAP)
    return places


def _edge(source: tuple[int, int], target: tuple[int, int]) -> str:
    x, to, y = source[0] + _WIDTH // 2, target[0] + _WIDTH // 2, target[1]
    bend = f"C{x} {y - _GAP // 3} {to} {y - 2 * _GAP // 3} {to} {y}"
    return f'<path d="M{x} {source[1] + _HEIGHT}V{y - _GAP}{bend}"/>'


def _box(info: TensorInfo, place: tuple[int, int], total: int, most: int) -> str:
    shape = "?" if info.shape is None else "x".join(map(str, info.shape))
    cost = f"{count(info.flops)} FLOPs, {info.flops / total:.1%}" if info.flops else ""
    lines = (
        info.name,
        f"{info.operator} {shape}",
        f"field {info.receptive_field or 'unknown'}",
        cost,
    )
    cut = (
        line if len(line) <= _LONGEST_LINE else f"…{line[1 - _LONGEST_LINE :]}" for line in lines
    )
    tip = "\n".join(filter(None, (*lines, info.algorithm, str(info.misfit or ""))))
    frame = " misfit" if info.misfit else ""
    return "".join(
        [
            f'<g transform="translate({place[0]} {place[1]})"><title>{escape(tip)}</title>',
            f'<rect class="box{frame}" width="{_WIDTH}" height="{_HEIGHT}"/>',
            f'<rect class="cost" width="{_WIDTH * info.flops / most:.1f}" height="{_HEIGHT}"/>',
            *(
                f'<text class="{"" if i else "name"}" x="6" y="{13 * i + 13}">{escape(line)}</text>'
                for i, line in enumerate(cut)
            ),
            "</g>",
        ]
    )


def _drawing(analysis: Analysis) -> str:
    places = _places(analysis)
    most = max([1, *(info.flops for info in analysis.values())])
    width, height = (max((place[i] for place in places.values()), default=0) for i in (0, 1))
    edges = (_edge(places[x], places[name]) for name, info in analysis.items() for x in info.inputs)
    boxes = (_box(info, places[name], analysis.flops, most) for name, info in analysis.items())
    head = f'<svg width="{width + _WIDTH + 2}" height="{height + _HEIGHT + 2}">'
    return "\n".join(itertools.chain([head], edges, boxes, ["</svg>"]))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = ["text"] * text_columns + ["figure"] * (len(cells) - text_columns)
        pairs = zip(kinds, map(escape, cells), strict=True)
        return f"<tr>{''.join(f'<{tag} class={kind}>{cell}</{tag}>' for kind, cell in pairs)}</tr>"

    return "\n".join(["<table>", line("th", headings), *(line("td", r) for r in rows), "</table>"])


def page(title: str, analysis: Analysis, notes: Iterable[str], tables: Iterable[Table]) -> str:
    """The notes, the graph with a bar for each layer's cost, and the tables."""
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8">',
            (
                '<meta http-equiv="Content-Security-Policy" '
                "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
            ),
            f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
            *(f"<p>{escape(note)}</p>" for note in notes),
            (
                "<p>A bar shows a layer's FLOPs, and a red frame discarding or implicit padding. "
                'Fields are size/stride/padding. The <a href="#figures">figures</a> follow.</p>'
            ),
            f'<section>{_drawing(analysis)}</section><h2 id="figures">Figures</h2>',
            *(f"<section>{_table(*table)}</section>" for table in tables),
            "</html>\n",
        ]
    )
