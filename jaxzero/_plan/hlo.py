"""Reads the text of a compiled program, to tell what one device sends and copies in a step."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_NAME = r"%[\w.\-]+"
_ARRAY = re.compile(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]")
_HOST = "S(5)"  # In the layout of an array in host memory.
_COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(-start)?"
)
_COPIES = {"copy", "copy-start", "slice", "dynamic-slice", "dynamic-update-slice"}


class Instruction(NamedTuple):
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

    @property
    def repeats(self) -> int:
        """Counts the runs of the called computation. A loop of unknown length counts once."""
        return int(self.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)

    @property
    def shape(self) -> list[int]:
        """Returns the shape of the first result."""
        return numbers(_ARRAY.findall(self.type)[0][1])

    @property
    def nbytes(self) -> float:
        return _nbytes(self.type)


Computation = dict[str, Instruction]  # By name, in the order in which they run.


class Module:
    """A program compiled for a number of `devices`. Its first computation is named "ENTRY"."""

    def __init__(self, hlo: str, devices: int) -> None:
        self.devices, self.computations = devices, dict[str, Computation]()
        for line in hlo.splitlines():
            if header := re.fullmatch(rf"(ENTRY|{_NAME}) .*\{{", line):
                current = self.computations[header[1]] = {}
            elif parts := re.match(rf" +(?:ROOT )?({_NAME}) = (.+?) ([a-z\-]+)\((.*?)\)", line):
                operands = re.findall(_NAME, parts[4])
                current[parts[1]] = Instruction(parts[1], parts[2], parts[3], operands, line)
                self._count_iterations(current[parts[1]], current)

    def _count_iterations(self, op: Instruction, computation: Computation) -> None:
        """XLA forgets the count of some loops that it has pipelined, though they still have one."""
        if "known_induction_variable" not in op.text or "known_trip_count" in op.text:
            return
        index = int(op.attribute(r'"tuple_index":"(\d+)"') or 0)
        start = computation[computation[op.operands[0]].operands[index]]
        while start.opcode == "copy":
            start = computation[start.operands[0]]
        tests = (x for x, _, _ in self._walk(op.attribute(rf"condition=({_NAME})") or ""))
        first, limit = (
            x.attribute(r"s32\[\] constant\((\d+)\)")
            for x in (start, next((x for x in tests if x.opcode == "constant"), op))
        )
        if first and limit:
            count = f' "known_trip_count":{{"n":"{int(limit) - int(first)}"}}'
            computation[op.name] = op._replace(text=op.text + count)

    def collectives(self, name: str = "ENTRY") -> Iterator[tuple[str, Instruction, int, float]]:
        """Yields each collective's kind, its instruction, its runs, and its bytes in one run."""
        for op, computation, count in self._walk(name):
            if kind := _COLLECTIVE.fullmatch(op.opcode):
                yield kind[1], op, count, self.sent_by(op, computation)

    def sent(self, name: str = "ENTRY") -> collections.Counter[str]:
        """Counts the bytes that one device sends, by kind of collective."""
        found = collections.Counter[str]()
        for kind, _, count, nbytes in self.collectives(name):
            found[kind] += round(count * nbytes)
        return found

    def sent_by(self, op: Instruction, computation: Computation) -> float:
        """Counts the bytes of the collective that `op` is or starts, assuming a ring."""
        if op.opcode == "async-start":
            return self.sent(op.callees[0]).total()
        if not (kind := _COLLECTIVE.fullmatch(op.opcode)):
            return 0
        n = len(self.groups_of(op)[0])
        shares = {"all-gather": n - 1, "all-reduce": 2 * (n - 1) / n, "collective-permute": 1}
        return sum(computation[x].nbytes for x in op.operands) * shares.get(kind[1], (n - 1) / n)

    def leaving(self, devices_per_node: int, name: str = "ENTRY") -> float:
        """Counts the bytes that leave the first node, if each has that many consecutive devices."""
        return sum(
            count * self.leaving_by(op, computation, devices_per_node)
            for op, computation, count in self._walk(name)
            if op.opcode != "async-start"
        )

    def leaving_by(self, op: Instruction, computation: Computation, devices_per_node: int) -> float:
        """Like `leaving`, for one collective. An all-reduce is taken to go in two levels."""
        if op.opcode == "async-start":
            return self.leaving(devices_per_node, op.callees[0])
        if not (kind := _COLLECTIVE.fullmatch(op.opcode)):
            return 0
        sent, nodes = self.sent_by(op, computation), self.groups_of(op) // devices_per_node
        if kind[1] == "collective-permute":
            return sent * int(np.sum((nodes[:, 0] == 0) & (nodes[:, 1] != 0)))
        n, total = nodes.shape[1], 0.0
        for group in nodes[(nodes == 0).any(axis=1) & nodes.any(axis=1)]:
            own, count = int(np.sum(group == 0)), len(set(group))
            factors = {"all-to-all": own * (n - own) / (n - 1)}
            factors["all-reduce"] = (1 - 1 / count) / (1 - 1 / n)
            total += sent * factors.get(kind[1], 1)  # A ring leaves the node through one device.
        return total

    def groups_of(self, op: Instruction) -> np.ndarray:
        """The devices of a collective, with a row for each group, however HLO writes them."""
        if found := re.search(r"replica_groups=mesh\[(.*?)\](.*?)\{(.*?)\}", op.text):
            sizes = {axis: int(n) for axis, n in re.findall(r"('\w+')=(\d+)", found[1])}
            used = [i for i, axis in enumerate(sizes) if axis in found[3]]
            devices = _device_list(found[2], self.devices).reshape(*sizes.values())
            size = math.prod(devices.shape[i] for i in used)
            return np.moveaxis(devices, used, range(-len(used), 0)).reshape(-1, size)
        if found := re.search(r"replica_groups=\[\d+,(\d+)\]<=(\S+)", op.text):
            return _device_list(found[2], self.devices).reshape(-1, int(found[1]))
        listed = op.attribute(r"(?:replica_groups|source_target_pairs)=\{\{(.*?)\}\}")
        return np.array([*map(numbers, listed.split("},{"))] if listed else [range(self.devices)])

    def host_traffic(self) -> collections.Counter[tuple[bool, bool]]:
        """Counts the bytes copied, keyed by (from host memory, to host memory)."""
        found = collections.Counter[tuple[bool, bool]]()
        for op, computation, count in self._walk("ENTRY"):
            if op.opcode in _COPIES:
                is_update = op.opcode == "dynamic-update-slice"
                source, result = computation[op.operands[is_update]].type, op.type.split(" ")[0]
                way = _HOST in source, _HOST in result
                found[way] += round(count * _nbytes(source if is_update else result)) * any(way)
        return +found

    def _walk(self, name: str, count: int = 1) -> Iterator[tuple[Instruction, Computation, int]]:
        """Yields each instruction that `name` runs, with its computation and its count of runs."""
        for op in self.computations[name].values():
            yield op, self.computations[name], count
            for callee in op.callees:
                yield from self._walk(callee, count * op.repeats)


def numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _nbytes(types: str) -> float:
    return (
        sum(int(bits or 8) * math.prod(numbers(dims)) for bits, dims in _ARRAY.findall(types)) / 8
    )


def _device_list(text: str, devices: int) -> np.ndarray:
    """Reads an order of devices: a list, or a reshaped and transposed range, as [4,8]T(1,0)."""
    if found := re.search(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", text):
        shape = numbers(found[1])
        return (
            np.arange(math.prod(shape))
            .reshape(shape)
            .transpose(numbers(found[2] or "") or range(len(shape)))
            .ravel()
        )
    return np.array(numbers(text) or range(devices))
