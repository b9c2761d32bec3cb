// The arguments of each kernel, and the per-cell logic that the CPU and CUDA versions share.
//
// kernels/native.py and cuda.py fill these structs field by field, so every field has eight bytes and their order is
// the interface. All arrays are contiguous. kernels/reference.py says what each kernel computes, in plain torch.
#pragma once

#include <cmath>
#include <cstdint>

#include "anywhere.h"

namespace icefall {

constexpr double kNever = -INFINITY;  // the score of a node or arc on no path
constexpr int64_t kNoToken = -1;      // a real node with no token left to emit
constexpr int64_t kPadding = -2;      // not a node at all
constexpr int64_t kNoArc = -1;

// NaN or +inf, which is no log-probability.
template <class T>
ANYWHERE bool is_broken(T x) {
  return !(x < T(INFINITY));
}

// One row of `boundary`: paths run from node (s0, t0) to node (s1, t1).
struct Span {
  int64_t s0, t0, s1, t1;
  ANYWHERE bool has_frame(int64_t t) const { return t0 <= t && t < t1; }
  ANYWHERE bool has_position(int64_t s) const { return s0 <= s && s <= s1; }
};

// The recursion. Scores run backwards from the last node,
//     beta(s, t) = log(exp(px(s, t) + beta(s + 1, t')) + exp(py(s, t) + beta(s, t + 1))),
// with t' = t for the regular type and t + 1 otherwise. Each term's share of that sum is the probability that a path at
// the node takes that arc, so a second, forward sweep only has to multiply shares to get each arc's occupancy.
//
// Nodes are swept by step d = t + regular * s. Then, for every type, step d depends on (d + 1, s) and (d + 1, s + 1)
// alone, and all its nodes can be computed at once.
template <class Real>
struct Lattice {
  enum Output : int64_t { kTotal, kShares, kOccupancy };
  struct Arcs {
    int64_t token, blank;  // offsets into px and py, or kNoArc
  };

  const Real *px, *py;   // (B, px_rows, px_columns), (B, py_rows, T)
  const int64_t* begin;  // (B, T): row r of frame t is position begin[t] + r. Null when row r is position r.
  const Span* spans;
  int64_t B, S, T, px_rows, px_columns, py_rows, regular;
  Output output;
  double least;   // occupancies below this would be denormal, and become 0
  double* total;  // (B,)
  Real *px_out, *py_out;
  double* scratch;  // (B, 4, S + 3)

  ANYWHERE int64_t position(int64_t b, int64_t row, int64_t t) const { return begin ? begin[b * T + t] + row : row; }

  // The arcs that leave node (s, t), for s within the span.
  ANYWHERE Arcs arcs(int64_t b, const Span& span, int64_t s, int64_t t) const {
    const bool framed = span.has_frame(t);
    if (!framed && !(t == span.t1 && regular && !begin)) return {kNoArc, kNoArc};
    const int64_t row = s - position(b, 0, t);
    return {s < span.s1 && 0 <= row && row < px_rows ? (b * px_rows + row) * px_columns + t : kNoArc,
            framed && 0 <= row && row < py_rows ? (b * py_rows + row) * T + t : kNoArc};
  }

  // The arcs stored at (row, t), for t from t0 to t1 inclusive.
  ANYWHERE Arcs stored_arcs(int64_t b, const Span& span, int64_t row, int64_t t) const {
    if (begin && t == span.t1) return {kNoArc, kNoArc};
    const int64_t s = position(b, row, t);
    return span.has_position(s) ? arcs(b, span, s, t) : Arcs{kNoArc, kNoArc};
  }

  ANYWHERE bool broken(Arcs at) const {
    return (at.token != kNoArc && is_broken(px[at.token])) || (at.blank != kNoArc && is_broken(py[at.blank]));
  }

  ANYWHERE void write(Arcs at, Real token, Real blank) const {
    if (at.token != kNoArc) px_out[at.token] = token;
    if (at.blank != kNoArc) py_out[at.blank] = blank;
  }

  // Splits a node's occupancy between its arcs, and replaces their shares by the result. The likelier arc takes what
  // the other leaves, so rounding loses no probability however long the utterance is.
  ANYWHERE void split(Arcs at, double node, double& token, double& blank) const {
    const Real token_share = at.token != kNoArc ? px_out[at.token] : 0;
    const Real blank_share = at.blank != kNoArc ? py_out[at.blank] : 0;
    const double minor = node * smaller(token_share, blank_share);
    token = token_share < blank_share ? minor : node - minor;
    blank = token_share < blank_share ? node - minor : minor;
    write(at, token < least ? 0 : token, blank < least ? 0 : blank);
  }
};

// Arcs of the joiner am[t] + lm[s]: scale * log_softmax(am[t] + lm[s])[token] + offset[s].
template <class Real>
struct SimpleJoiner {
  const Real *am, *lm;    // (B, T, V), (B, S + 1, V)
  const int64_t* tokens;  // (B, S + 1)
  const Span* spans;
  int64_t B, S, T, V, px_columns, blank;
  double scale;
  Real* normalizer;  // (B, S + 1, T, 2): a shift and a reciprocal sum

  ANYWHERE int64_t row(int64_t b, int64_t s) const { return b * (S + 1) + s; }
  ANYWHERE int64_t token_arc(int64_t b, int64_t s, int64_t t) const { return (b * S + s) * px_columns + t; }
  ANYWHERE int64_t blank_arc(int64_t b, int64_t s, int64_t t) const { return row(b, s) * T + t; }
};

template <class Real>
struct SimpleArcs {
  SimpleJoiner<Real> joiner;
  const Real *token_offset, *blank_offset;  // (B, S + 1)
  Real *px, *py;
};

template <class Real>
struct SimpleArcsGrad {
  SimpleJoiner<Real> joiner;
  const Real *px_grad, *py_grad;
  Real *am_grad, *lm_grad, *token_offset_grad, *blank_offset_grad;
};

// The nodes of a band, in the order utterance, frame, position. joiner.py says what the five outputs are.
template <class>
struct BandNodes {
  const int64_t *begin, *tokens;  // (B, T), (B, S + 1)
  const Span* spans;
  const int64_t *starts, *widths;  // (B + 1,): each utterance's first node; (B,): its nodes in each frame
  int64_t B, S, T, max_width;
  int64_t *utterances, *am_rows, *lm_rows, *node_tokens, *slots;

  ANYWHERE void write(int64_t b, int64_t n) const {
    const int64_t t = spans[b].t0 + (n - starts[b]) / widths[b], row = (n - starts[b]) % widths[b];
    const int64_t lm_row = b * (S + 1) + begin[b * T + t] + row, token = tokens[lm_row];
    utterances[n] = b;
    am_rows[n] = token == kPadding ? -1 : b * T + t;
    lm_rows[n] = lm_row;
    node_tokens[n] = token;
    slots[n] = (b * max_width + row) * T + t;
  }
};

// The next four problems surround the joiner's matrix products. On a GPU, what those products read and write may be
// `Stored` in half precision, for the tensor cores. All other arithmetic is in `Real`.

// The log-softmax of each row, at its token and at blank only.
template <class Real, class Stored = Real>
struct RowArcs {
  const Stored* logits;   // (N, V)
  const int64_t* tokens;  // (N,)
  int64_t N, V, blank;
  Real *token_arc, *blank_arc;  // (N,)
  Real* normalizer;             // (N, 2): the largest logit, and 1 / sum(exp(logit - largest))
};

template <class Real, class Stored = Real>
struct RowArcsGrad {
  const Stored* logits;
  const Real* normalizer;
  const int64_t* source;  // (N,): the row of `logits` and `normalizer` to read. Null for row n.
  const int64_t* tokens;
  const Real *token_grad, *blank_grad;
  int64_t N, V, blank;
  Stored* logits_grad;  // (N, V); may be `logits` itself when `source` is null
};

// Probabilities below this change no float32 gradient, and their denormal products would slow the matrix products.
template <class Real>
ANYWHERE Real least_probability() {
  return sizeof(Real) == 4 ? Real(1e-16) : Real(1e-100);
}

enum Activation : int64_t { kTanh, kRelu };

// hidden[n] = activation(am[am_rows[n]] + lm[lm_rows[n]]), or 0 where am_rows[n] is negative.
template <class Real, class Stored = Real>
struct JoinerHidden {
  const Real *am, *lm;
  const int64_t *am_rows, *lm_rows;
  int64_t N, J;
  Activation activation;
  Stored* hidden;  // (N, J)
};

template <class Real, class Stored = Real>
struct JoinerHiddenGrad {
  const Stored *hidden, *hidden_grad;
  const int64_t *am_rows, *lm_rows;
  int64_t N, J;
  Activation activation;
  Real *am_grad, *lm_grad;  // added to
};

// Where one utterance's band may lie.
struct BandLimits {
  Span span;
  int64_t width, step, first, last;  // `begin` goes from `first` to `last`, by at most `step` a frame

  ANYWHERE BandLimits(Span span, int64_t width, bool regular)
      : span(span), width(width), step(regular ? width - 1 : 1), last(larger<int64_t>(span.s1 - width + 1, 0)) {
    first = smaller(span.s0, last);
  }
  ANYWHERE int64_t highest(int64_t t) const { return smaller(last, first + larger<int64_t>(t - span.t0, 0) * step); }
  ANYWHERE int64_t lowest(int64_t t) const {
    return smaller(highest(t), larger(first, last - larger<int64_t>(span.t1 - 1 - t, 0) * step));
  }

  // Turns wishes for the frames t0 to t1 - 2 into a valid band over all T frames.
  ANYWHERE void repair(int64_t* begin, int64_t T) const {
    int64_t monotonic = last, raised = last;
    for (int64_t t = T - 1; t >= 0; --t) {
      if (span.has_frame(t) && t < span.t1 - 1) monotonic = smaller(monotonic, begin[t]);
      raised = larger(monotonic, raised - step);
      begin[t] = smaller(raised, highest(t));
    }
  }
};

// Each frame's best window of occupancy, then repaired.
template <class Real>
struct WindowBounds {
  const Real *px_grad, *py_grad;
  const Span* spans;
  const int64_t* widths;  // (B,)
  int64_t B, S, T, px_columns, legacy;
  double noise;    // a frame whose best score by the paper is below this takes the legacy window
  int64_t* begin;  // (B, T)

  // Every window past this one is as empty as it is.
  ANYWHERE int64_t last_window(const BandLimits& band) const { return smaller(S - band.width, band.span.s1) + 1; }
};

// The band chosen over all frames jointly. It works on the lattice's shares, which have beta folded in: the forward
// probability of a set of partial paths is then already the mass that they keep of the whole lattice.
template <class Real>
struct SearchBounds {
  enum Type : int64_t { kRegular, kModified, kConstrained };
  static constexpr double kLevel = 1e100;

  const Real *token_share, *blank_share;
  const Span* spans;
  const int64_t* widths;
  int64_t B, S, T, px_columns, max_width;
  Type type;
  double least_share;  // shares are raised to this, so that even hopeless windows can be ranked
  // (B, 2, S + 1, max_width + 2), for even and odd frames. A window's survivor is a level, and then the probability at
  // each of the window's positions and the one above, times kLevel ^ level. That keeps any range without logarithms.
  double* survivors;
  int32_t* parents;  // (B, T, S + 1)
  int64_t* begin;

  ANYWHERE double* survivor(int64_t b, int64_t t, int64_t window) const {
    return survivors + ((b * 2 + (t & 1)) * (S + 1) + window) * (max_width + 2);
  }

  // Puts all the mass at the first node, as the survivor of the frame before the first.
  ANYWHERE void start(int64_t b, const BandLimits& band) const {
    double* before = survivor(b, band.span.t0 - 1, band.first);
    for (int64_t i = 0; i < band.width + 2; ++i) before[i] = i == 1 + band.span.s0 - band.first;
  }

  ANYWHERE double token(int64_t b, const BandLimits& band, int64_t s, int64_t t) const {
    return s < band.span.s1 ? larger<double>(least_share, token_share[(b * S + s) * px_columns + t]) : 0;
  }
  ANYWHERE double blank(int64_t b, const BandLimits& band, int64_t s, int64_t t) const {
    return s <= band.span.s1 ? larger<double>(least_share, blank_share[(b * (S + 1) + s) * T + t]) : 0;
  }

  // Chooses the predecessor that keeps the most through frame t inside `window`, the highest among equals.
  ANYWHERE void extend(int64_t b, const BandLimits& band, int64_t t, int64_t window) const {
    const int64_t R = band.width;
    double* const after = survivor(b, t, window);

    // First, the share of each position's mass that gets through. Only a modified path may leave by the top token.
    double* const through = after + 1;
    double above = type == kModified;
    for (int64_t r = R - 1; r >= 0; --r) {
      through[r] = blank(b, band, window + r, t) + token(b, band, window + r, t) * above;
      above = type == kRegular ? through[r] : 1;
    }

    const int64_t lowest = t == band.span.t0 ? band.first : larger(window - band.step, band.lowest(t - 1));
    int64_t parent = smaller(window, band.highest(t - 1));
    double best = 0, best_level = INFINITY;
    for (int64_t from = parent; from >= lowest; --from) {
      const double* before = survivor(b, t - 1, from);
      const int64_t rise = window - from;
      double kept = 0, level = before[0];
      for (int64_t r = 0; r < R && r + rise <= R; ++r) kept += before[1 + rise + r] * through[r];
      if (!(kept > 0)) continue;
      while (kept < 1 / kLevel) kept *= kLevel, ++level;
      if (level < best_level || (level == best_level && kept > best)) best = kept, best_level = level, parent = from;
    }
    parents[(b * T + t) * (S + 1) + window] = int32_t(parent);

    const double* before = survivor(b, t - 1, parent);
    const int64_t rise = window - parent;
    double climbing = 0;
    for (int64_t r = 0; r < R; ++r) {
      const double node = (r + rise <= R ? before[1 + rise + r] : 0) + (type == kRegular ? climbing : 0);
      after[1 + r] = node * blank(b, band, window + r, t) + (type == kRegular ? 0 : climbing);
      climbing = node * token(b, band, window + r, t);
    }
    after[1 + R] = type == kModified ? climbing : 0;
    for (after[0] = before[0]; best > 0 && after[0] < best_level; ++after[0])
      for (int64_t r = 0; r <= R; ++r) after[1 + r] *= kLevel;
  }

  ANYWHERE void trace_back(int64_t b, const BandLimits& band) const {
    int64_t window = band.highest(band.span.t1 - 1);
    for (int64_t t = band.span.t1 - 1; t >= band.span.t0; --t) {
      begin[b * T + t] = window;
      window = parents[(b * T + t) * (S + 1) + window];
    }
    band.repair(begin + b * T, T);  // fills in the padding frames
  }
};

// CTC over the L = 2 S + 1 states blank, token, blank, ..., blank. A path stays, moves on by one state, or skips a
// blank between different tokens. A state's occupancy is exp(alpha + beta - total), where only alpha includes its
// emission.
template <class Real>
struct Ctc {
  const Real* emissions;  // (B, T, L)
  const int64_t* labels;  // (B, L)
  const Span* spans;      // from (0, 0) to (target length, input length)
  int64_t B, T, L;
  double* total;
  Real* occupancy;  // (B, T, L)
  double* alpha;    // (B, T + 2, L); the last two rows are for beta

  // Whether `state` can be reached from two states before it.
  ANYWHERE bool skips_to(int64_t b, int64_t state) const {
    return state >= 3 && state % 2 == 1 && labels[b * L + state] != labels[b * L + state - 2];
  }
};

}  // namespace icefall

// Exports `name`, which runs Problem<float> or Problem<double> through the `run` overload of the including file.
#define ENTRY_POINT(name, Problem)                                                                               \
  extern "C" __attribute__((visibility("default"))) int name(const void* problem, int64_t size, int64_t dtype) { \
    using namespace icefall;                                                                                     \
    if (size != sizeof(Problem<float>)) return kWrongArguments;                                                  \
    if (dtype == kFloat32) return run(*static_cast<const Problem<float>*>(problem));                             \
    if (dtype == kFloat64) return run(*static_cast<const Problem<double>*>(problem));                            \
    return kWrongArguments;                                                                                      \
  }
