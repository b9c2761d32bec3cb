"""Interpolated, modified Kneser-Ney estimation (Chen and Goodman, 1998).

    p(w | h) = (a(hw) - D(a(hw))) / a(h*) + b(h) p(w | h'),    b(h) = sum over w of D(a(hw)) / a(h*)

h' is h without its oldest token, and a(h*) sums a(hw) over w. a is the count for the highest order and for n-grams that
begin a sentence, and otherwise the number of different tokens seen before the n-gram. Below unigrams, p is uniform.
KenLM's estimator is not in its Python package, so this one is numpy.
"""

import numpy as np

from icefall_stable.decoding.scorers.ngrams import NEVER, Ngrams
from icefall_stable.decoding.scorers.trie import ROOT, Trie

# Where too few n-grams are rare for the estimate of the discounts, as among the unigrams of a small vocabulary.
_FALLBACK_DISCOUNTS = np.array([0.0, 0.5, 1.0, 1.5])
_FIRST_PRUNED_ORDER = 3


def estimate(text: np.ndarray, vocab_size: int, order: int, min_count: int = 1) -> Ngrams:
    """`text` is the sentences in a row, each as the start symbol `vocab_size`, its tokens, and the end symbol.

    N-grams of three or more tokens that occur under `min_count` times are left out, and their share backs off.
    """
    trie, counts = _count(text, vocab_size, order)
    links = trie.suffix_links()
    predecessors = np.bincount(links[trie.levels[0].stop :], minlength=len(trie))
    adjusted = np.where(predecessors > 0, predecessors, counts)
    adjusted[vocab_size + 1] = 0  # the start is never predicted
    kept = counts >= min_count
    kept[: trie.levels[: _FIRST_PRUNED_ORDER - 1][-1].stop] = True

    probs, backoffs = np.ones((2, len(trie)))
    probs[ROOT] = 1 / vocab_size
    for level in trie.levels:
        (parents, _), own = trie.arcs_into(level), adjusted[level]
        taken = np.where(kept[level], _discounts(own)[own.clip(max=3)], own)
        totals = np.bincount(parents, own)[parents]
        backoffs[parents] = np.bincount(parents, taken)[parents] / totals
        probs[level] = (own - taken) / totals + backoffs[parents] * probs[links[level]]
    log_probs, log_backoffs = (np.log10(values[kept]).astype(np.float32) for values in (probs, backoffs))
    log_probs[ROOT], log_probs[vocab_size + 1] = 0, NEVER
    return Ngrams(_pruned(trie, kept), log_probs.clip(max=0), log_backoffs, np.arange(vocab_size, dtype=np.int32))


def _count(text: np.ndarray, start_symbol: int, order: int) -> tuple[Trie, np.ndarray]:
    trie = Trie(start_symbol + 1)
    places, nodes = np.arange(len(text), dtype=np.int32), text + 1  # where each n-gram ends, and its node
    counts = [np.bincount(nodes, minlength=len(trie))]
    goes_on = np.append(text[1:] != start_symbol, False)
    for _ in range(order - 1):
        longer = goes_on[places]
        if not longer.any():
            break
        places = places[longer] + 1
        nodes = trie.grow(nodes[longer], text[places])
        counts.append(np.bincount(nodes - trie.levels[-1].start))
    return trie, np.concatenate(counts)


def _discounts(counts: np.ndarray) -> np.ndarray:
    """D(0) to D(3 or more): D(k) = k - (k + 1) Y n[k + 1] / n[k], where n[k] n-grams have the count k."""
    n, k = np.bincount(counts.clip(max=5), minlength=5)[:5], np.arange(1, 4)
    if not n[1:].all():
        return _FALLBACK_DISCOUNTS
    y = n[1] / (n[1] + 2 * n[2])
    discounts = k - (k + 1) * y * n[k + 1] / n[k]
    return np.append(0.0, discounts) if (discounts > 0).all() else _FALLBACK_DISCOUNTS


def _pruned(trie: Trie, kept: np.ndarray) -> Trie:
    """The parts of an n-gram occur at least as often as it does, so a kept node's parent is kept."""
    pruned, numbers = Trie(trie.num_symbols), np.cumsum(kept) - 1
    for level in trie.levels[1:]:
        parents, symbols = trie.arcs_into(level)
        if kept[level].any():
            pruned.add_level(trie.key(numbers[parents], symbols)[kept[level]])
    return pruned
