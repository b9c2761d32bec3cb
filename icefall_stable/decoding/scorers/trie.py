"""Sequences of symbols as one sorted array, on which millions of look-ups are one numpy call."""

import numpy as np

ROOT = 0
_BLOCK = 1 << 20  # nodes that are linked at once, which bounds the temporary arrays


class Trie:
    """Nodes are numbered by depth, then parent, then symbol. Every symbol has a node under the root, `symbol + 1`.

    The arc into node n has the key `parent * num_symbols + symbol`, at `keys[n - 1]`.
    """

    def __init__(self, num_symbols: int) -> None:
        self.num_symbols = num_symbols
        self.keys = np.arange(num_symbols, dtype=np.int64)
        self.levels = [slice(1, num_symbols + 1)]  # the nodes of depth 1, 2, ...

    def __len__(self) -> int:
        return len(self.keys) + 1

    def key(self, parents: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        return parents.astype(np.int64) * self.num_symbols + symbols

    def add_level(self, keys: np.ndarray) -> None:
        """`keys` are distinct and sorted, and their parents lie in the last level."""
        self.levels.append(slice(len(self), len(self) + len(keys)))
        self.keys = np.concatenate([self.keys, keys])

    def grow(self, parents: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        """Add a level with these arcs, which may repeat, and return the node that each leads to."""
        keys, places = np.unique(self.key(parents, symbols), return_inverse=True)
        self.add_level(keys)
        return self.levels[-1].start + places

    def arcs_into(self, nodes: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their parents and symbols."""
        places = slice(nodes.start - 1, nodes.stop - 1) if isinstance(nodes, slice) else nodes - 1
        return np.divmod(self.keys[places], self.num_symbols)

    def children(self, parents: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        """-1 where there is no such arc, or the parent is -1."""
        wanted = self.key(parents, symbols)
        places = np.searchsorted(self.keys, wanted).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == wanted, places + 1, -1)

    def suffix_links(self) -> np.ndarray:
        """For each node, that of the longest proper suffix of its sequence (Aho and Corasick, 1975)."""
        links = np.full(len(self), ROOT, dtype=np.int32)
        for level in self.levels[1:]:
            for first in range(level.start, level.stop, _BLOCK):
                nodes = np.arange(first, min(first + _BLOCK, level.stop))
                suffixes, symbols = self.arcs_into(nodes)
                while len(nodes):  # ends at the root, which has every symbol
                    suffixes = links[suffixes]
                    links[nodes] = found = self.children(suffixes, symbols)
                    nodes, suffixes, symbols = nodes[found < 0], suffixes[found < 0], symbols[found < 0]
        return links

    def first_arcs(self, num_nodes: int) -> np.ndarray:
        """The arcs out of node n < `num_nodes` are those from `result[n]` to `result[n + 1]`."""
        return np.searchsorted(self.keys, np.arange(num_nodes + 1, dtype=np.int64) * self.num_symbols).astype(np.int32)

    def arc_symbols(self) -> np.ndarray:
        return (self.keys % self.num_symbols).astype(np.int32)
