"""Prices each operation of a compiled GPU program, from the program's text.

A matmul takes its FLOPs, and a kernel its bytes, so an attention kernel's time is only a floor.
A fusion takes what the compiler's own model says. A loop of unknown length counts once.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

# What an H100 sustained: in UltraBERT's projections, and in a copy.
FLOPS, BYTES = 660e12, 3e12
_LAUNCH_SECONDS = 2e-6
# The compiler's model assumes the card's nominal bandwidth.
_SLOWER_THAN_MODELLED = 3.35e12 / BYTES

_HEADER = re.compile(r"(?:ENTRY )?%(\S+) .*\{")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z\-]*)\((.*?)\)(?:$|, (.*))")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_UNFUSED = ("copy", "transpose", "sort", "scatter")


class Cost(NamedTuple):
    """An operation's seconds, over all the times that it runs.

    "waiting" is the time by which a matmul's memory traffic outlasts its arithmetic.
    """

    kind: Literal["matmuls", "waiting", "attention", "rest"]
    label: str
    seconds: float


@dataclasses.dataclass
class _Instruction:
    name: str
    result: str
    opcode: str
    operands: list["_Instruction"]
    attributes: str
    callee: list["_Instruction"]

    def find(self, pattern: str) -> str | None:
        """Returns the first group of the pattern's first match among the attributes."""
        return found[1] if (found := re.search(pattern, self.attributes)) else None

    @property
    def shape(self) -> list[int]:
        """Returns the shape of the first result."""
        return _sizes(_ARRAY.findall(self.result)[0][1])

    @property
    def bytes(self) -> float:
        # A library call's last result is scratch space, which it hardly touches.
        result = re.sub(r", [su]8\[\d+\]\S*\)$", "", self.result)
        return sum(int(bits or 8) / 8 * math.prod(_sizes(x)) for bits, x in _ARRAY.findall(result))

    @property
    def traffic_seconds(self) -> float:
        return (self.bytes + sum(each.bytes for each in self.operands)) / BYTES


def costs(text: str) -> Iterator[Cost]:
    """Yields the cost of each operation in the text of a program compiled with cost statistics."""
    return _walk(_entry(text), 1)


def _entry(text: str) -> list[_Instruction]:
    """Returns the program's main computation. Each one stands after those that it calls."""
    computations: dict[str, list[_Instruction]] = {}
    body: list[_Instruction] = []
    by_name: dict[str, _Instruction] = {}
    for line in text.splitlines():
        if header := _HEADER.fullmatch(line):
            body = computations[header[1]] = []
        elif parts := _INSTRUCTION.match(line):
            name, result, opcode, operands, attributes = parts.groups("")
            inputs = [by_name[each] for each in re.findall(r"%([\w.\-]+)", operands)]
            new = by_name[name] = _Instruction(name, result, opcode, inputs, attributes, [])
            # Of a conditional's branches, the last is the one for true.
            called = new.find(r"(?:calls=|body=|to_apply=|branch_computations=\{[^}]*)%([\w.\-]+)")
            new.callee = computations[called] if called else []
            body.append(new)
    return body


def _walk(body: list[_Instruction], runs: int) -> Iterator[Cost]:
    for each in body:
        # A custom fusion is a library call on a slice of its operands, which it reads in place.
        if each.opcode in ("while", "call", "conditional") or "__custom_fusion" in each.attributes:
            trips = each.find(r'"known_trip_count":\{"n":"(\d+)"')
            yield from _walk(each.callee, runs * int(trips or 1))
        elif each.opcode in ("custom-call", "fusion", *_UNFUSED):
            yield from (cost._replace(seconds=runs * cost.seconds) for cost in _price(each))


def _price(each: _Instruction) -> Iterator[Cost]:
    label = each.find(r"/(\w+)/mpmd_map\"") if each.opcode == "custom-call" else None
    label = label or each.find(r'custom_call_target="([^"]+)"') or each.name.partition(".")[0]
    if flops := _flops(each, label):
        yield Cost("matmuls", label, flops / FLOPS + _LAUNCH_SECONDS)
        yield Cost("waiting", label, max(each.traffic_seconds - flops / FLOPS, 0))
    elif each.opcode == "custom-call":
        kind = "attention" if re.search("attention|fmha", label) else "rest"
        yield Cost(kind, label, each.traffic_seconds + _LAUNCH_SECONDS)
    else:
        arrays = re.sub(r"\{[^}]*\}|/\*.*?\*/", "", each.result)
        yield Cost("rest", f"{label} {arrays}", _fusion_seconds(each) + _LAUNCH_SECONDS)


def _flops(each: _Instruction, label: str) -> float:
    if each.opcode == "custom-call" and label.endswith("_matmul"):
        (tokens, depth), columns = each.operands[0].shape, each.shape[1]
        weights = [x for x in each.operands[1:] if x.shape == [depth, columns]]
        return 2 * tokens * depth * columns * len(weights)
    total = 0.0
    for dot in [each] if "cublas" in label else (x for x in each.callee if x.opcode == "dot"):
        axes = dot.find(r'lhs_contracting_dim\w*\W+([\d,"]+)') or ""
        total += 2 * math.prod(dot.shape + [dot.operands[0].shape[x] for x in _sizes(axes)])
    return total


def _fusion_seconds(each: _Instruction) -> float:
    # The usual model takes a scatter to rewrite all of its target, and misreads a Triton fusion.
    if each.callee and (root := each.callee[-1]).opcode == "scatter":
        return 3 * root.operands[-1].bytes / BYTES
    name = "indexing-cost-model" if "block_level_fusion_config" in each.attributes else ""
    if modelled := each.find(rf'"exec_time_us":([^,]+),[^}}]*"name":"{name}"'):
        return float(modelled) * 1e-6 * _SLOWER_THAN_MODELLED
    return each.traffic_seconds


def _sizes(listed: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", listed)]
