"""Counts the kernels of a compiled program's main loop, and the bytes that they read and write."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

# These only name memory, or wait for another instruction, so they start no kernel.
_NO_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all")
# These read no more of their first operand than they give.
_SLICES = ("slice", "dynamic-slice", "gather")
# These change their first operand where it lies. The number is that of the operand written there.
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    size: int  # of its result, in bytes
    opcode: str
    operands: tuple[str, ...]
    attributes: str

    def callee(self, role: str) -> str:
        return self.attributes.split(f"{role}=%")[1].split(",")[0].strip()


Computation = dict[str, Instruction]


class Launch(NamedTuple):
    instruction: Instruction
    moved: int  # bytes
    by_data: bool  # in an inner loop whose trips depend on the data


class Program:
    """An optimised HLO module, from its text."""

    def __init__(self, text: str):
        self._computations: dict[str, Computation] = {}
        for head, body in re.findall(r"^(\S.*) \{\n((?:  .*\n)+)\}", text, re.MULTILINE):
            name = "entry" if head.startswith("ENTRY") else head.split()[0].lstrip("%")
            instructions = map(_instruction, body.splitlines())
            self._computations[name] = {each.name: each for each in instructions}

    def step(self) -> list[Launch]:
        """One trip of the largest outer loop. An inner loop that depends on data counts once."""
        loops = (each for each in self._computations["entry"].values() if each.opcode == "while")
        return max((list(self._launches(loop.callee("body"), False)) for loop in loops), key=len)

    def _launches(self, name: str, by_data: bool) -> Iterator[Launch]:
        computation = self._computations[name]
        for each in computation.values():
            if each.opcode == "while":
                known = re.search(r"known_trip_count\W+n\W+(\d+)", each.attributes)
                trip = list(self._launches(each.callee("body"), by_data or not known))
                yield from trip * (int(known[1]) if known else 1)
            elif each.opcode == "call":
                yield from self._launches(each.callee("to_apply"), by_data)
            elif each.opcode == "conditional":
                named = re.findall(r"%([\w.-]+)", each.attributes)
                branches = (own for own in named if own in self._computations)
                yield from max((list(self._launches(own, by_data)) for own in branches), key=len)
            elif each.opcode not in _NO_KERNEL and not each.opcode.endswith("-done"):
                yield Launch(each, self._moved(each, computation), by_data)

    def _moved(self, instruction: Instruction, computation: Computation) -> int:
        if instruction.opcode != "fusion":
            return instruction.size + sum(computation[name].size for name in instruction.operands)
        fused = self._computations[instruction.callee("calls")]
        read, written = 0, instruction.size
        for parameter in (each for each in fused.values() if each.opcode == "parameter"):
            wanted = 0
            for user, position in _uses(parameter, fused):
                if position == 0 and user.opcode in _UPDATES:
                    written -= parameter.size - fused[user.operands[_UPDATES[user.opcode]]].size
                elif position == 0 and user.opcode in _SLICES:
                    wanted += user.size
                else:
                    wanted = parameter.size
            read += min(wanted, parameter.size)
        return read + max(written, 0)


def _uses(value: Instruction, computation: Computation) -> Iterator[tuple[Instruction, int]]:
    """The instructions that take a value, or a view of it, and as which of their operands."""
    for user in computation.values():
        if value.name in user.operands:
            further = list(_uses(user, computation)) if user.opcode == "bitcast" else []
            yield from further or [(user, user.operands.index(value.name))]


def _instruction(line: str) -> Instruction:
    name, definition = line.strip().removeprefix("ROOT ").split(" = ", 1)
    call = re.search(r" ([a-z][\w-]*)\(([^)]*)\)", definition)
    assert call is not None
    arrays = re.findall(r"([a-z]+)(\d*)\w*\[([\d,]*)\]", definition[: call.start()])
    size = sum(
        max(int(bits or 8) // 8, 1) * math.prod(int(n) for n in shape.split(",") if n)
        for _, bits, shape in arrays
    )
    operands = tuple(re.findall(r"%([\w.-]+)", call[2]))
    return Instruction(name.lstrip("%"), size, call[1], operands, definition[call.end() :])
