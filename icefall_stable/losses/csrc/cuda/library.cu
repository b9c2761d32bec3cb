// The CUDA library: one translation unit, so that nvcc starts once for each architecture.
#include "bounds.h"
#include "ctc.h"
#include "durations.h"
#include "lattice.h"
#include "rows.h"
#include "simple.h"

#define ENTRY_POINT_WITH_HALVES(name, Problem)                                                         \
  ENTRY_POINT(name, Problem,                                                                           \
              if (dtype == kFloat16) return run(*static_cast<const Problem<float, __half>*>(problem)); \
              if (dtype == kBfloat16) return run(*static_cast<const Problem<float, __nv_bfloat16>*>(problem));)

ENTRY_POINT(lattice, Lattice)
ENTRY_POINT(duration_lattice, DurationLattice)
ENTRY_POINT(simple_factors, SimpleFactors)
ENTRY_POINT(simple_arcs, SimpleArcsOfSums)
ENTRY_POINT(simple_weights, SimpleWeights)
ENTRY_POINT(simple_arcs_grad, SimpleGradOfSums)
ENTRY_POINT(band_nodes, BandNodes)
ENTRY_POINT_WITH_HALVES(row_arcs, RowArcs)
ENTRY_POINT_WITH_HALVES(row_arcs_grad, RowArcsGrad)
ENTRY_POINT_WITH_HALVES(joiner_hidden, JoinerHidden)
ENTRY_POINT_WITH_HALVES(joiner_hidden_grad, JoinerHiddenGrad)
ENTRY_POINT(window_bounds, WindowBounds)
ENTRY_POINT(search_bounds, SearchBounds)
ENTRY_POINT(ctc, Ctc)

// This library has its own copy of the CUDA runtime, which must be told the device. It shares torch's primary context.
extern "C" __attribute__((visibility("default"))) int use_stream(int64_t device, cudaStream_t stream) {
  icefall::current_stream = stream;
  return cudaSetDevice(int(device));
}
