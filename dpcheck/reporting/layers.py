"""Places the nodes of a graph without cycles in rows, so that edges point down and few of them cross."""

from __future__ import annotations

import graphlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

_SWEEPS = 8


@dataclass(eq=False)
class Stop:
    """A node, or the place where a long edge crosses a row. `x` is its centre."""

    width: float
    row: int = 0
    x: float = 0
    above: list[Stop] = field(default_factory=list)
    below: list[Stop] = field(default_factory=list)


def lay_out(
    widths: Sequence[float], edges: Sequence[tuple[int, int]], gap: float
) -> tuple[list[Stop], list[list[Stop]]]:
    """Return a stop for each node, and for each edge its stops from source to sink, one in every row."""
    nodes = [Stop(width, row) for width, row in zip(widths, _rows(len(widths), edges), strict=True)]
    paths = []
    for source, sink in ((nodes[a], nodes[b]) for a, b in edges):
        paths.append([source, *(Stop(0, row) for row in range(source.row + 1, sink.row)), sink])
        for upper, lower in itertools.pairwise(paths[-1]):
            upper.below.append(lower)
            lower.above.append(upper)
    rows: list[list[Stop]] = [[] for _ in range(1 + max(node.row for node in nodes))]
    for stop in dict.fromkeys(itertools.chain(nodes, *paths)):
        rows[stop.row].append(stop)

    # Each stop is drawn to its neighbours in the row before, down and up in turn, which also sorts the rows.
    tries = []
    for side in ("above", "below") * _SWEEPS:
        for row in rows if side == "above" else reversed(rows):
            wanted = {stop: fmean(other.x for other in getattr(stop, side) or [stop]) for stop in row}
            row.sort(key=wanted.__getitem__)
            _place(row, [wanted[stop] for stop in row], gap)
        tries.append((sum(map(_crossings, rows)), [list(row) for row in rows]))
    rows = min(tries, key=lambda pair: pair[0])[1]
    for _ in range(_SWEEPS):
        for row in (*rows, *reversed(rows)):
            _place(row, [fmean(other.x for other in stop.above + stop.below or [stop]) for stop in row], gap)
    # Few rounds, since two long edges that cross push each other further in each.
    for _ in range(3):
        for path in paths:
            _straighten(path, rows, gap)
    return nodes, paths


def _straighten(path: list[Stop], rows: list[list[Stop]], gap: float) -> None:
    """Put a long edge's stops in one line, or a node under its only source. Room is made on the right."""
    source, *between, sink = path
    moving = between or ([sink] if len(sink.above) == len(source.below) == 1 else [])
    low, high = -math.inf, math.inf
    for stop in moving:
        place = rows[stop.row].index(stop)
        for left in rows[stop.row][:place][-1:]:
            low = max(low, left.x + (left.width + stop.width) / 2 + gap)
        for right in rows[stop.row][place + 1 :][:1]:
            high = min(high, right.x - (right.width + stop.width) / 2 - gap)
    for stop in moving:
        stop.x = max(min(source.x, high), low)
        for left, right in itertools.pairwise(rows[stop.row]):
            right.x = max(right.x, left.x + (left.width + right.width) / 2 + gap)


def _rows(count: int, edges: Sequence[tuple[int, int]]) -> list[int]:
    sources, sinks = ([list[int]() for _ in range(count)] for _ in range(2))
    for source, sink in edges:
        sources[sink].append(source)
        sinks[source].append(sink)
    order, rows = list(graphlib.TopologicalSorter(dict(enumerate(sources))).static_order()), [0] * count
    for node in order:
        rows[node] = max((rows[source] + 1 for source in sources[node]), default=0)
    # An input or a side branch belongs just above its first use, and not at the top.
    for node in reversed(order):
        if sinks[node] and len(sinks[node]) >= len(sources[node]):
            rows[node] = min(rows[sink] for sink in sinks[node]) - 1
    return rows


def _place(row: list[Stop], wanted: list[float], gap: float) -> None:
    """Put each stop as near to its wanted centre as the order and the widths allow."""
    steps = ((left.width + right.width) / 2 + gap for left, right in itertools.pairwise(row))
    offsets = list(itertools.accumulate(steps, initial=0.0))
    # Stops that would overlap move as one block, to the mean of where they want it.
    blocks: list[list[float]] = []
    for centre, offset in zip(wanted, offsets, strict=False):
        blocks.append([centre - offset])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    starts = (start for block in blocks for start in [fmean(block)] * len(block))
    for stop, start, offset in zip(row, starts, offsets, strict=False):
        stop.x = start + offset


def _crossings(row: list[Stop]) -> int:
    links = [(upper.x, lower.x) for upper in row for lower in upper.below]
    return sum((a - c) * (b - d) < 0 for (a, b), (c, d) in itertools.combinations(links, 2))
