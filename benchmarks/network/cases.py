"""The calls that are measured, and the fewest bytes with which each can cross between the nodes."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    operation: str
    element: str = "float32"
    op: str = "sum"
    prescale: float = 1
    postscale: float = 1

    def __str__(self) -> str:
        details = [self.element] * (self.element != "float32") + [self.op] * (self.op != "sum")
        details += ["scaled"] * (self.prescale != 1)
        return " ".join([self.operation, *details])

    @property
    def width(self) -> int:
        return 4 if self.element == "float32" else 2

    def blocks(self, size: int, ranks: int) -> list[int]:
        """The bytes of each rank's block, about `size` in all. Uneven ones grow as 1, 2, 3.

        In an all_to_all, rank s sends block (s + d) mod ranks to rank d.
        """
        weights = range(1, ranks + 1) if self.operation.endswith("_v") else [1] * ranks
        return [size // 4 * weight // sum(weights) * 4 for weight in weights]

    def least_bytes(self, blocks: Sequence[int], nodes: Sequence[int], root: int) -> int:
        """`nodes` has each rank's node. Data that a node's ranks share or reduce crosses once."""
        ranks = range(len(nodes))
        if self.operation.startswith("all_to_all"):
            pairs = [(s, d) for s in ranks for d in ranks if nodes[s] != nodes[d]]
            return sum(blocks[(s + d) % len(nodes)] for s, d in pairs)
        if self.operation.startswith(("gather", "scatter")):
            return sum(blocks[rank] for rank in ranks if nodes[rank] != nodes[root])
        passes = 2 if self.operation == "all_reduce" else 1
        return passes * (len(set(nodes)) - 1) * sum(blocks)


CASES = [
    Case("all_reduce"),
    Case("all_reduce", "float16", "avg"),
    Case("reduce"),
    Case("reduce", "float16", "avg"),
    Case("reduce_scatter"),
    Case("reduce_scatter", "float16", "avg"),
    Case("reduce_scatter", "bfloat16", "avg", prescale=0.5, postscale=4),
    Case("reduce_scatter_v"),
    Case("broadcast"),
    Case("all_gather"),
    Case("all_gather_v"),
    Case("gather"),
    Case("gather_v"),
    Case("scatter"),
    Case("scatter_v"),
    Case("all_to_all"),
    Case("all_to_all_v"),
]
