"""Counting the kernels of a program that XLA has compiled for a GPU, and the bytes they move."""

import re
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
# These only name memory, and launch nothing.
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "copy-done", "after-all"}


class Instruction(NamedTuple):
    name: str
    result: str
    opcode: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match[1] if match else None

    @property
    def trip_count(self) -> int | None:
        """How often a loop runs, if the compiler knows."""
        count = self.attribute(r'"known_trip_count":\{"n":"(\d+)"')
        return int(count) if count else None


class Kernel(NamedTuple):
    """One launch.

    Attributes:
        name: The instruction's name.
        kind: "product" for a convolution or matrix product, "scatter", "question" where the host
            waits for a loop's or a branch's condition, or "other".
        bytes: The size of its operands and results. One that it reads only in part counts in full.
        launches: How often it runs.
    """

    name: str
    kind: str
    bytes: int
    launches: float


def bytes_of(result_type: str) -> int:
    """The size of a type such as "f32[2,3]{1,0}", or of a tuple of them."""
    return sum(
        int(bits or 8) * prod(int(length) for length in lengths.split(",") if length) // 8
        for bits, lengths in _ARRAY.findall(result_type)
    )


class Program:
    """The text of a compiled program, from `as_text`."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, list[Instruction]] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            matches = filter(None, map(_INSTRUCTION.match, body.splitlines()))
            self._computations[name] = [
                Instruction(m[1], m[2], m[3], re.findall(r"%[\w.\-]+", m[4]), m[5] or "")
                for m in matches
            ]
            if is_entry:
                self._entry = name

    def _called(self, instruction: Instruction) -> list[str]:
        pattern = r"(?:calls|body|condition|to_apply|computations?)=(\{.*?\}|\S+)"
        return re.findall(r"%[\w.\-]+", " ".join(re.findall(pattern, instruction.attributes)))

    def _kind(self, instruction: Instruction) -> str:
        fused = [i for name in self._called(instruction) for i in self._computations[name]]
        opcodes = {i.opcode for i in (instruction, *fused)}
        target = instruction.attribute(r'custom_call_target="(.*?)"') or ""
        if opcodes & {"convolution", "dot"} or target.startswith(("__cudnn$conv", "__cublas")):
            return "product"
        return "scatter" if opcodes & {"scatter", "select-and-scatter"} else "other"

    def _kernels(self, computation: str, launches: float) -> Iterator[Kernel]:
        instructions = self._computations[computation]
        sizes = {instruction.name: bytes_of(instruction.result) for instruction in instructions}
        for instruction in instructions:
            name, result, opcode, operands, _ = instruction
            if opcode in ("while", "conditional", "call"):
                turns = instruction.trip_count
                if turns is None and opcode != "call":
                    yield Kernel(name, "question", 0, launches)
                called = self._called(instruction)
                if turns:  # the host counts the turns, and never runs the condition
                    called = [instruction.attribute(r"body=([^\s,]+)") or ""]
                for inner in called:
                    yield from self._kernels(inner, launches * (turns or 1))
            elif opcode not in _FREE:
                if opcode == "custom-call":  # its last result is a workspace
                    result = re.sub(r", [us]8\[\d+\]\S*\)$", ")", result)
                moved = bytes_of(result) + sum(sizes[operand] for operand in set(operands))
                yield Kernel(name, self._kind(instruction), moved, launches)

    def kernels(self) -> list[Kernel]:
        """All that one call launches, if each loop of unknown length runs once."""
        return list(self._kernels(self._entry, 1))

    def step_kernels(self, steps_in_turn: int = 1) -> list[Kernel]:
        """What one step launches: a turn of the main loop, or without a loop the whole call.

        The main loop is the one that moves the most bytes through products.
        """

        def turn(loop: Instruction) -> list[Kernel]:
            launches = 1 / steps_in_turn
            inside = [k for name in self._called(loop) for k in self._kernels(name, launches)]
            return inside + (
                [] if loop.trip_count else [Kernel(loop.name, "question", 0, launches)]
            )

        turns = [turn(i) for i in self._computations[self._entry] if i.opcode == "while"]
        main = max(turns, key=lambda kernels: moved(kernels, "product"), default=[])
        return main if moved(main, "product") else self.kernels()


def moved(kernels: list[Kernel], *kinds: str) -> float:
    """The bytes that the kernels of these kinds read and write."""
    return sum(kernel.bytes * kernel.launches for kernel in kernels if kernel.kind in kinds)


def launched(kernels: list[Kernel], *kinds: str) -> float:
    """How many kernels of these kinds run."""
    return sum(kernel.launches for kernel in kernels if kernel.kind in kinds)
