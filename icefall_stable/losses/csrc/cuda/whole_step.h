// All that `transducer_losses` does between its matrix products, in five calls. See ../../whole_step.py.
// They queue the other files' kernels, and keep what no product reads in one workspace.
#pragma once

#include "bounds.h"
#include "lattice.h"
#include "rows.h"
#include "simple.h"
#include "weights.h"

namespace icefall {

struct StepSizes {
  int64_t B, S, T, V, J, padded_V, regular, N, max_width;
};

// The batch's integers, in one array of B (S + 8) + 1, for one copy to the GPU.
struct StepTable {
  int64_t *widths, *node_widths, *starts, *tokens;
  Span* spans;

  StepTable(int64_t* first, int64_t B) : widths(first), node_widths(first + B), starts(first + 2 * B) {
    spans = reinterpret_cast<Span*>(starts + B + 1), tokens = starts + 5 * B + 1;
  }
};

template <class Real>
class Workspace {
  const uintptr_t first;

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = first + bytes;
    bytes += pieces(count * sizeof(T), 256) * 256;
    return reinterpret_cast<T*>(address);
  }

 public:
  int64_t bytes = 0;
  Real *rows, *normalizers, *px, *py_grad, *arcs, *arc_grads, *weighed_grads, *node_normalizers;
  Real *am_grad, *lm_grad, *bias_grad;  // in this order, so that they are cleared as one
  double *total, *scratch;
  Run<Real>* runs;
  Repeat* repeats;
  int64_t *utterances, *am_rows, *used_am_rows, *lm_rows, *tokens, *slots;

  Workspace(const StepSizes& n, void* memory) : first(reinterpret_cast<uintptr_t>(memory)) {
    const int64_t frames = n.B * n.T, positions = n.B * (n.S + 1);
    rows = take<Real>(2 * (frames + positions)), normalizers = take<Real>(2 * positions * n.T);
    px = take<Real>(n.B * n.S * (n.T + n.regular)), py_grad = take<Real>(positions * n.T);
    for (Real** pairs : {&arcs, &arc_grads, &weighed_grads, &node_normalizers}) *pairs = take<Real>(2 * n.N);
    total = take<double>(n.B), scratch = take<double>(n.B * 4 * (n.S + 3));
    runs = take<Run<Real>>(positions * pieces(n.T + n.regular * n.S, kStepsPerRun)), repeats = take<Repeat>(positions);
    for (int64_t** list : {&utterances, &am_rows, &used_am_rows, &lm_rows, &tokens, &slots}) *list = take<int64_t>(n.N);
    am_grad = take<Real>(frames * n.J), lm_grad = take<Real>(positions * n.J), bias_grad = take<Real>(n.padded_V);
  }
};

// On the host: `check_lattices`, `band_widths` and the counts of `list_nodes`.
struct StepPlan {
  const Span* boundary;
  const int64_t* symbols;
  int64_t B, S, T, V, J, padded_V, regular, s_range, is_double;
  int64_t* table;
  int64_t* results;  // N, max_width and the workspace's bytes. They stay 0 if an input is wrong.

  void write() const {
    const StepTable out(table, B);
    StepSizes sizes{B, S, T, V, J, padded_V, regular, 0, 0};
    for (int64_t b = 0; b < B; ++b) {
      const auto [s0, t0, s1, t1] = out.spans[b] = boundary[b];
      if (!(0 <= s0 && s0 <= s1 && s1 <= S && 0 <= t0 && t0 <= t1 && t1 <= T)) return;
      for (int64_t s = 0; s <= S; ++s) {
        const bool emits = s0 <= s && s < s1;
        if (emits && (symbols[b * S + s] < 0 || symbols[b * S + s] >= V)) return;
        out.tokens[b * (S + 1) + s] = emits ? symbols[b * S + s] : s == s1 ? kNoToken : kPadding;
      }
      const int64_t needed = larger<int64_t>(2, regular && t0 < t1 ? 1 + pieces(s1 - s0, t1 - t0) : 0);
      out.widths[b] = smaller(larger(s_range, needed), S + 1), out.node_widths[b] = smaller(out.widths[b], s1 + 1);
      out.starts[b] = sizes.N;
      sizes.N += out.node_widths[b] * (t1 - t0), sizes.max_width = larger(sizes.max_width, out.widths[b]);
    }
    results[0] = out.starts[B] = sizes.N, results[1] = sizes.max_width;
    results[2] = is_double ? Workspace<double>(sizes, nullptr).bytes : Workspace<float>(sizes, nullptr).bytes;
  }
};

// What all five calls are told. It lies on the host.
template <class Real, class Stored>
struct Step : StepSizes {
  int64_t blank;
  Activation activation;
  double scale, lm_scale, least, negligible;
  const Stored *simple_am, *simple_lm;
  int64_t* table_memory;
  void* work_memory;
  Real *am_exp, *lm_exp, *py;  // py holds Z, then the arcs, and in the backward pass W
  Stored *hidden, *logits;

  StepTable table() const { return {table_memory, B}; }
  Workspace<Real> work() const { return {*this, work_memory}; }

  SmoothedJoiner<Real, Stored> joiner() const {
    using Joiner = SmoothedJoiner<Real, Stored>;
    const auto rows = reinterpret_cast<typename Joiner::Row*>(work().rows);
    const auto normalizers = reinterpret_cast<typename Joiner::Normalizer*>(work().normalizers);
    return {simple_am, simple_lm, table().tokens, table().spans, B, S, T, V, T + regular, blank, scale, lm_scale,
            am_exp, lm_exp, rows, normalizers};
  }

  SmoothedWeights<Real, Stored> weights() const { return {joiner(), work().px, work().py_grad, py, work().repeats}; }

  // The whole lattice, or with `begin` the band.
  SortedLattice<Real> lattice(const Real* tokens, const Real* blanks, const int64_t* begin, Real* token_out,
                              Real* blank_out) const {
    const int64_t px_rows = begin ? max_width : S, columns = begin ? T : T + regular, py_rows = px_rows + !begin;
    return {{tokens, blanks, begin, table().spans, B, S, T, px_rows, columns, py_rows, regular,
             Lattice<Real>::kOccupancy, least, work().total, token_out, blank_out, work().scratch},
            work().runs};
  }
};

template <class Real, class Stored = Real>
struct StepFactors {
  const Step<Real, Stored>* step;
  const Real *weight, *bias;
  Stored *padded_weight, *padded_bias;
};

template <class Real, class Stored = Real>
struct StepBand {
  const Step<Real, Stored>* step;
  const Stored *am, *lm;
  int64_t legacy;
  double noise;
  Real *losses, *px_grad, *py_grad;
  int64_t* begin;
};

template <class Real, class Stored = Real>
struct StepPruned {
  const Step<Real, Stored>* step;
  const int64_t* begin;
  Real* losses;
};

template <class Real, class Stored = Real>
struct StepWeights {
  const Step<Real, Stored>* step;
  const Real *px_grad, *py_grad, *simple_weights, *pruned_weights;
  int64_t simple_stride, pruned_stride;
};

template <class Real, class Stored = Real>
struct StepGradients {
  const Step<Real, Stored>* step;
  Real *am_product, *lm_product;
  const Stored *hidden_grad, *weight_product;
  Stored *simple_am_grad, *simple_lm_grad, *am_grad, *lm_grad;
  Real *weight_grad, *bias_grad;
};

// The small work of the backward pass has two kernels, since each launch costs the host more than it does the GPU.

template <class Real, class Stored>
struct Preparation {
  Weigh<Real> tokens, blanks;
  JoinerHidden<Real, Stored> unused;  // the activation at a node without a gradient may hold NaN, so it is cleared
  Real* sums;
  int64_t sums_count;
};

template <class Real, class Stored>
KERNEL prepare_gradients_kernel(const Preparation<Real, Stored> p) {
  weigh_items(p.tokens), weigh_items(p.blanks);
  FOR_ITEM(pack, pieces(p.sums_count, 4)) store<4>(p.sums + 4 * pack, [](int) { return 0; });
  FOR_ITEM(lane, p.unused.N * kWarp) {
    if (const int64_t n = lane / kWarp; p.unused.am_rows[n] < 0)
      FOR_LANE(j, p.unused.J) p.unused.hidden[n * p.unused.J + j] = Stored(Real(0));
  }
}

// Both arrays begin an allocation, or a part of the workspace, so they are aligned for packs.
template <class From, class To>
struct Conversion {
  static constexpr int kWidth = 8;
  const From* from;
  int64_t count;
  To* to;

  __device__ void write() const {
    FOR_ITEM(pack, count / kWidth) {
      const Packed<From, kWidth> values = load<kWidth>(from + pack * kWidth);
      store<kWidth>(to + pack * kWidth, [&](int i) { return values.values[i]; });
    }
    FOR_ITEM(i, count % kWidth) to[count - 1 - i] = To(from[count - 1 - i]);
  }
};

template <class Real, class Stored>
struct Conversions {
  Conversion<Real, Stored> am, lm;
  Conversion<Stored, Real> weight;
  Conversion<Real, Real> bias;
};

template <class Real, class Stored>
KERNEL convert_gradients_kernel(const Conversions<Real, Stored> p) {
  p.am.write(), p.lm.write(), p.weight.write(), p.bias.write();
}

template <class Real, class Stored>
int run(const StepFactors<Real, Stored>& p) {
  const Step<Real, Stored>& s = *p.step;
  TRY(run(s.joiner()));
  return run(OutputLayer<Real, Stored>{p.weight, p.bias, s.V, s.J, s.padded_V, p.padded_weight, p.padded_bias});
}

template <class Real, class Stored>
int run(const StepBand<Real, Stored>& p) {
  const Step<Real, Stored>& s = *p.step;
  const StepTable table = s.table();
  const Workspace<Real> w = s.work();
  TRY(run(SmoothedArcs<Real, Stored>{s.joiner(), w.px, s.py}));
  const SortedLattice<Real> lattice = s.lattice(w.px, s.py, nullptr, p.px_grad, p.py_grad);
  TRY(run(lattice));
  TRY(run(WindowBounds<Real>{p.px_grad, p.py_grad, table.spans, table.widths, s.B, s.S, s.T, s.T + s.regular, p.legacy,
                             p.noise, p.begin}));
  TRY(run(BandNodes<Real>{p.begin, table.tokens, table.spans, table.starts, table.node_widths, s.B, s.S, s.T,
                          s.max_width, w.utterances, w.am_rows, w.lm_rows, w.tokens, w.slots}));
  const auto am = reinterpret_cast<const Real*>(p.am), lm = reinterpret_cast<const Real*>(p.lm);
  const JoinerHidden<Real, Stored> hidden{am, lm, w.am_rows, w.lm_rows, s.N, s.J, s.activation, s.hidden};
  TRY(launch_hidden<Stored>(hidden));
  // Without nodes, this writes the losses alone.
  return launch_items(unsort_nodes_kernel<Real>, s.B, NodeLattice<Real>{lattice, nullptr, 0, 0, 0, 0, p.losses});
}

template <class Real, class Stored>
int run(const StepPruned<Real, Stored>& p) {
  const Step<Real, Stored>& s = *p.step;
  const Workspace<Real> w = s.work();
  Real* const blank_arcs = w.arcs + s.N;
  TRY(run(RowArcs<Real, Stored>{s.logits, w.tokens, s.N, s.padded_V, s.blank, w.arcs, blank_arcs, w.node_normalizers}));
  const SortedLattice<Real> band = s.lattice(w.arcs, blank_arcs, p.begin, w.arc_grads, w.arc_grads + s.N);
  return run(NodeLattice<Real>{band, w.slots, s.N, 0, 0, s.negligible, p.losses});
}

template <class Real, class Stored>
int run(const StepWeights<Real, Stored>& p) {
  const Step<Real, Stored>& s = *p.step;
  const Workspace<Real> w = s.work();
  TRY(run(WeighNodes<Real>{w.arc_grads, p.pruned_weights, p.pruned_stride, w.utterances, w.am_rows, 2, s.N,
                           w.weighed_grads, w.used_am_rows}));
  const auto weigh = [&](const Real* occupancy, int64_t size, Real* out) {
    return Weigh<Real>{occupancy, p.simple_weights, p.simple_stride, s.B, size, -1, s.negligible, out};
  };
  const JoinerHidden<Real, Stored> unused{nullptr, nullptr, w.used_am_rows, nullptr, s.N, s.J, s.activation, s.hidden};
  const Preparation<Real, Stored> preparation{weigh(p.px_grad, s.S * (s.T + s.regular), w.px),
                                              weigh(p.py_grad, (s.S + 1) * s.T, w.py_grad), unused, w.am_grad,
                                              w.bias_grad + s.padded_V - w.am_grad};
  TRY(launch_items(prepare_gradients_kernel<Real, Stored>, larger(s.N * kWarp, s.B * s.S * s.T), preparation));
  const RowArcsGrad<Real, Stored> rows{s.logits, w.node_normalizers, nullptr, w.tokens, w.weighed_grads,
                                       w.weighed_grads + s.N, s.N, s.padded_V, s.blank, s.logits};
  TRY(run(RowArcsGradAndSums<Real, Stored>{rows, w.bias_grad}));
  return run(s.weights());
}

template <class Real, class Stored>
int run(const StepGradients<Real, Stored>& p) {
  const Step<Real, Stored>& s = *p.step;
  const Workspace<Real> w = s.work();
  TRY(run(JoinerHiddenGrad<Real, Stored>{s.hidden, p.hidden_grad, w.used_am_rows, w.lm_rows, s.N, s.J, s.activation,
                                         w.am_grad, w.lm_grad}));
  const Conversions<Real, Stored> conversions{{w.am_grad, s.B * s.T * s.J, p.am_grad},
                                              {w.lm_grad, s.B * (s.S + 1) * s.J, p.lm_grad},
                                              {p.weight_product, s.V * s.J, p.weight_grad},
                                              {w.bias_grad, s.V, p.bias_grad}};
  TRY(launch_items(convert_gradients_kernel<Real, Stored>, pieces(larger(s.B * s.T, s.V) * s.J, 8), conversions));
  return run(SmoothedGrad<Real, Stored>{s.weights(), p.am_product, p.lm_product, p.simple_am_grad, p.simple_lm_grad});
}

}  // namespace icefall
