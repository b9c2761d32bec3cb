// The CUDA library: one translation unit, so that nvcc starts once for each architecture.
#include "bounds.h"
#include "ctc.h"
#include "durations.h"
#include "lattice.h"
#include "rows.h"
#include "simple.h"
#include "weights.h"
#include "whole_step.h"

// Exports `name`, which runs Problem<float> or Problem<double>. Further arguments are statements for other dtypes.
#define LOSS_KERNEL(name, Problem, ...)                                          \
  GPU_EXPORT int name(const char* bytes, int64_t size) {                         \
    using namespace icefall;                                                     \
    int64_t dtype = -1;                                                          \
    if (size >= int64_t(sizeof dtype)) std::memcpy(&dtype, bytes, sizeof dtype); \
    if (dtype == kFloat32) return run_call<Problem<float>>(bytes, size);         \
    if (dtype == kFloat64) return run_call<Problem<double>>(bytes, size);        \
    __VA_ARGS__                                                                  \
    return kWrongArguments;                                                      \
  }

#define LOSS_KERNEL_WITH_HALVES(name, Problem)                                                      \
  LOSS_KERNEL(name, Problem,                                                                        \
              if (dtype == kFloat16) return run_call<Problem<float, __half>>(bytes, size);          \
              if (dtype == kBfloat16) return run_call<Problem<float, __nv_bfloat16>>(bytes, size);)

LOSS_KERNEL(lattice, SortedLattice)
LOSS_KERNEL(node_lattice, NodeLattice)
LOSS_KERNEL(duration_lattice, DurationLattice)
LOSS_KERNEL(weigh, Weigh)
LOSS_KERNEL(weigh_nodes, WeighNodes)
LOSS_KERNEL_WITH_HALVES(simple_factors, SmoothedJoiner)
LOSS_KERNEL_WITH_HALVES(simple_arcs, SmoothedArcs)
LOSS_KERNEL_WITH_HALVES(simple_weights, SmoothedWeights)
LOSS_KERNEL_WITH_HALVES(simple_arcs_grad, SmoothedGrad)
LOSS_KERNEL(band_nodes, BandNodes)
LOSS_KERNEL_WITH_HALVES(output_layer, OutputLayer)
LOSS_KERNEL_WITH_HALVES(row_arcs, RowArcs)
LOSS_KERNEL_WITH_HALVES(row_arcs_grad, RowArcsGradAndSums)
LOSS_KERNEL_WITH_HALVES(joiner_hidden, JoinerHiddenOfEither)
LOSS_KERNEL_WITH_HALVES(joiner_hidden_grad, JoinerHiddenGrad)
LOSS_KERNEL(window_bounds, WindowBounds)
LOSS_KERNEL(search_bounds, SearchBounds)
LOSS_KERNEL(ctc, Ctc)
LOSS_KERNEL_WITH_HALVES(step_factors, StepFactors)
LOSS_KERNEL_WITH_HALVES(step_band, StepBand)
LOSS_KERNEL_WITH_HALVES(step_pruned, StepPruned)
LOSS_KERNEL_WITH_HALVES(step_weights, StepWeights)
LOSS_KERNEL_WITH_HALVES(step_gradients, StepGradients)

GPU_EXPORT int step_plan(const char* bytes, int64_t size) {
  icefall::StepPlan plan;
  if (size != sizeof plan) return icefall::kWrongArguments;
  std::memcpy(&plan, bytes, sizeof plan);
  plan.write();
  return 0;
}
