"""What one device sends in a step, read from the compiler's scheduled HLO.

A transfer counts as exposed unless a matrix product is scheduled between its start and its end.
That is a reading of the schedule and not a time: one small product hides a large transfer.
"""

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_NAME = r"%[\w.\-]+"
_ARRAY = re.compile(r"\b([a-z]+(\d*)\w*)\[([\d,]*)\]")
_HOST = "S(5)"  # In the layout of an array in host memory.
_COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(-start)?"
)


@dataclasses.dataclass(frozen=True)
class Transfer:
    """One collective, over all the turns of the loops around it.

    Attributes:
        nbytes: What a device sends. A sum or a gather is taken to run on a ring.
        links: The mean number of links that a byte crosses, or 1 if the chips have no coordinates.
    """

    kind: str
    dtype: str
    nbytes: float
    links: float
    is_exposed: bool


class _Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    operands: list[str]
    text: str

    def attribute(self, pattern: str) -> str | None:
        found = re.search(pattern, self.text)
        return found[1] if found else None

    @property
    def callees(self) -> list[str]:
        listed = self.attribute(r"branch_computations=\{(.*?)\}") or ""
        named = re.findall(rf"(?:calls|body|to_apply|e_computation)=({_NAME})", self.text)
        return named + re.findall(_NAME, listed)


def transfers(hlo: str, coords: Sequence[Sequence[int]] | int) -> list[Transfer]:
    """`coords` has each device's place on a grid of links, or is just the number of devices.

    Every branch of a conditional counts.
    """
    return list(_Module(hlo, coords).transfers("ENTRY", set()))


def host_traffic(hlo: str) -> collections.Counter[tuple[bool, bool]]:
    """Bytes copied, by whether they come from host memory and whether they go there."""
    return _Module(hlo, 1).host_traffic("ENTRY")


class _Module:
    def __init__(self, hlo: str, coords: Sequence[Sequence[int]] | int) -> None:
        if isinstance(coords, int):
            self.distances = 1 - np.eye(coords)
        else:
            self.distances = abs(np.array(coords)[:, None] - np.array(coords)).sum(-1)
        self.computations: dict[str, dict[str, _Instruction]] = {}
        for line in hlo.splitlines():
            if header := re.fullmatch(rf"(ENTRY|{_NAME}) .*\{{", line):
                current = self.computations[header[1]] = {}
            elif parts := re.match(rf" +(?:ROOT )?({_NAME}) = (.+?) ([a-z\-]+)\((.*?)\)", line):
                operands = re.findall(_NAME, parts[4])
                current[parts[1]] = _Instruction(*parts.group(1, 2, 3), operands, line)
        self.multiplies = functools.cache(self._multiplies)

    def transfers(self, computation: str, chains: set[str]) -> Iterator[Transfer]:
        instructions = self.computations[computation]
        for op in instructions.values():
            found = []
            # The TPU compiler repeats a collective in each of the fusions that advance it.
            chain = op.attribute(r'chain_id="(\d+)"')
            if (kind := _COLLECTIVE.fullmatch(op.opcode)) and chain not in chains:
                chains.update([chain] if chain else [])
                is_scatter = kind[1] == "all-reduce" and "all-reduce-scatter" in computation
                types = " ".join(instructions[name].type for name in op.operands)
                found = [self._transfer(op, "reduce-scatter" if is_scatter else kind[1], types)]
                found = _hidden(found) if chain else found
            for callee in op.callees:
                is_loop = op.opcode == "while"
                inner = list(self.transfers(callee, set() if is_loop else chains))
                turns = self._turns(op) if is_loop and inner else 1
                found += [dataclasses.replace(x, nbytes=x.nbytes * turns) for x in inner]
            if found and op.opcode.endswith("-start") and self._overlaps(op, instructions):
                found = _hidden(found)
            yield from found

    def host_traffic(self, computation: str) -> collections.Counter[tuple[bool, bool]]:
        instructions = self.computations[computation]
        found = collections.Counter[tuple[bool, bool]]()
        for op in instructions.values():
            if op.opcode in (
                "copy",
                "copy-start",
                "slice",
                "dynamic-slice",
                "dynamic-update-slice",
            ):
                is_update = op.opcode == "dynamic-update-slice"
                source, result = instructions[op.operands[is_update]].type, op.type.split(" ")[0]
                way = _HOST in source, _HOST in result
                found[way] += _nbytes(source if is_update else result) * any(way)
            for callee in op.callees:
                inner = +self.host_traffic(callee)
                turns = self._turns(op) if op.opcode == "while" and inner else 1
                found.update({way: nbytes * turns for way, nbytes in inner.items()})
        return +found

    def _transfer(self, op: _Instruction, kind: str, types: str) -> Transfer:
        if kind == "collective-permute":
            pairs = np.reshape(_numbers(op.attribute(r"target_pairs=(\S+)") or ""), (-1, 2))
            hops = [self.distances[a, b] for a, b in pairs if a != b]
            share, links = len(hops) / len(self.distances), np.mean(hops or [0])
        else:
            groups = _groups(op.text) or [list(range(len(self.distances)))]
            n, apart = len(groups[0]), [self.distances[np.ix_(group, group)] for group in groups]
            share = {"all-gather": n - 1, "all-reduce": 2 * (n - 1) / n}.get(kind, (n - 1) / n)
            if kind == "all-to-all":
                links = np.sum(apart) / max(1, len(groups) * n * (n - 1))
            else:  # On a ring, each device talks to its nearest neighbour in the group.
                links = np.mean([np.sort(each)[:, min(1, n - 1)] for each in apart])
        return Transfer(
            kind, _ARRAY.findall(types)[0][0], _nbytes(types) * share, float(links), is_exposed=True
        )

    def _overlaps(self, start: _Instruction, instructions: dict[str, _Instruction]) -> bool:
        later = itertools.dropwhile(lambda op: op is not start, instructions.values())
        during = itertools.takewhile(lambda op: start.name not in op.operands, later)
        return '"is_sync":true' not in start.text and any(map(self._is_product, during))

    def _is_product(self, op: _Instruction) -> bool:
        is_library_call = op.opcode == "custom-call" and "__cublas" in op.text
        is_own = op.opcode in ("dot", "convolution")
        return is_own or is_library_call or any(map(self.multiplies, op.callees))

    def _multiplies(self, computation: str) -> bool:
        return any(map(self._is_product, self.computations[computation].values()))

    def _turns(self, loop: _Instruction) -> int:
        if known := loop.attribute(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        # TPU programs do not say. Their loops count from 0 to a constant, in steps of a constant.
        test = self.computations[loop.attribute(rf"condition=({_NAME})")]
        body = self.computations[loop.attribute(rf"body=({_NAME})")]
        (compare,) = (op for op in test.values() if op.opcode == "compare")
        counter, bound = (test[name] for name in compare.operands)
        root = next(op for op in body.values() if op.text.lstrip().startswith("ROOT"))
        advance = body[root.operands[int(counter.attribute(r"index=(\d+)"))]]
        while advance.opcode == "copy":
            advance = body[advance.operands[0]]
        (step,) = (body[name] for name in advance.operands if body[name].opcode == "constant")
        bound, step = (int(op.attribute(r"constant\((\d+)\)")) for op in (bound, step))
        return -(-bound // step)


def _hidden(found: list[Transfer]) -> list[Transfer]:
    return [dataclasses.replace(x, is_exposed=False) for x in found]


def _nbytes(types: str) -> float:
    arrays = _ARRAY.findall(types)
    return sum(int(bits or 8) * math.prod(_numbers(dims)) for _, bits, dims in arrays) / 8


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _groups(text: str) -> list[list[int]]:
    """The devices that take part together, from any of HLO's three ways to write them."""

    def iota(text: str) -> np.ndarray:
        shape, _, order = text.partition("T")
        ids = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
        return ids.transpose(_numbers(order)) if order else ids

    iota_pattern = r"\[[\d,]+\](?:T\([\d,]+\))?"
    if found := re.search(rf"replica_groups=\[(\d+),\d+\]<=({iota_pattern})", text):
        return iota(found[2]).reshape(int(found[1]), -1).tolist()
    if found := re.search(r"replica_groups=mesh\[(.*?)\](.*?) \{(.*?)\}", text):
        sizes = {name: int(n) for name, n in re.findall(r"'(\w+)'=(\d+)", found[1])}
        ids = np.arange(math.prod(sizes.values()))
        if found[2]:
            permuted = re.search(iota_pattern, found[2])
            ids = iota(permuted[0]) if permuted else np.array(_numbers(found[2]))
        used = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", found[3])]
        ids = np.moveaxis(ids.reshape(*sizes.values()), used, range(-len(used), 0))
        return ids.reshape(-1, math.prod(ids.shape[-len(used) :])).tolist()
    listed = re.search(r"replica_groups=\{(.*?\})\}", text.replace("replica_groups={}", ""))
    return [_numbers(group) for group in re.findall(r"\{(.*?)\}", listed[1])] if listed else []
