"""Gives each item an owner, in pieces of bounded size. Arithmetic on counts only."""

import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_MIXED_ITEMS = 4  # A piece of several batches may hold so many of its largest items on a device.


class Demand(NamedTuple):
    """So many `items`, each of which takes `flops` and has `nbytes` of operands and results."""

    items: int
    flops: float
    nbytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Share:
    """Consecutive items of a batch, from `start` on.

    Attributes:
        batch: The position of the batch.
        start: The first item.
        table: A row for each device, with its items counted from `start`, and -1 for none.
        turns: So many times the table is applied, each time to the next items.
    """

    batch: int
    start: int
    table: np.ndarray
    turns: int = 1

    @property
    def count(self) -> int:
        """The items of one turn."""
        return int(self.table.max()) + 1


Piece = list[Share]  # What the devices work on between two exchanges.


def pieces(demands: Sequence[Demand], n: int, limit: int) -> list[Piece]:
    """For `n` devices, which should each hold about `limit` bytes of items at a time.

    A large batch is worked through in turns, with as many items for every device. Small batches and
    what is left of large ones are mixed, so that different devices can run different programs.
    """
    found, left = [], {}
    for i, (count, _, nbytes) in enumerate(demands):
        each, fit = count // n, max(1, limit // nbytes)
        done = each * n if each > fit else 0
        if done:
            slots = next(k for k in range(fit, 0, -1) if each % k == 0)
            found.append([Share(i, 0, np.arange(n * slots).reshape(n, slots), each // slots)])
        if done < count:
            left[i] = done
    return found + list(_mixed(demands, left, n, limit))


def _mixed(
    demands: Sequence[Demand], starts: dict[int, int], n: int, limit: int
) -> Iterator[Piece]:
    """The costliest item goes first, and each to the device that has least to do."""

    def added(i: int, loads: list[tuple[float, int]]) -> Share:
        owned: list[list[int]] = [[] for _ in range(n)]
        owners = []
        for _ in range(demands[i].items - starts[i]):
            load, device = heapq.heappop(loads)
            heapq.heappush(loads, (load + demands[i].flops, device))
            owners.append(device)
        for item, device in enumerate(sorted(owners)):
            owned[device].append(item)
        slots = max(map(len, owned))
        return Share(i, starts[i], np.array([row + [-1] * (slots - len(row)) for row in owned]))

    piece: Piece = []
    loads = [(0.0, device) for device in range(n)]
    for i in sorted(starts, key=lambda i: -demands[i].flops):
        piece.append(added(i, loads))
        sizes = [(x.table.shape[1], demands[x.batch].nbytes) for x in piece]
        most = _MIXED_ITEMS * max(limit, *(nbytes for _, nbytes in sizes))
        if len(piece) > 1 and sum(slots * nbytes for slots, nbytes in sizes) > most:
            yield piece[:-1]
            loads = [(0.0, device) for device in range(n)]
            piece = [added(i, loads)]
    if piece:
        yield piece
