"""The keys of star graphs. They are part of `Config`, so this file imports no torch."""

from dataclasses import dataclass

from nanobst.keys import key


@dataclass(frozen=True, kw_only=True)
class StarGraphKeys:
    stargraph_degree: int = key(2, "arms of a star graph", least=1, heading="Stargraph")
    stargraph_path_length: int = key(5, "nodes from the centre to a tip, both included", least=2)
    stargraph_min_path_length: int = key(
        0, "each arm draws its length from this to stargraph_path_length; 0 = equal arms", least=0
    )
    stargraph_max_nodes: int = key(50, "node labels to draw from", least=2)
    stargraph_curriculum: int = key(
        0, "training graphs over which arms and labels grow to full size", least=0
    )
    stargraph_path_curriculum: int = key(
        0, "training graphs over which the goal moves out from two edges to the tip", least=0
    )
    stargraph_fixed_graphs: int = key(
        0, "train on this many graphs, over and over; 0 = always new ones", least=0
    )
