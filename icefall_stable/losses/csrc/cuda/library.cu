// The CUDA library: one translation unit, so that nvcc starts once for each architecture.
#include "bounds.h"
#include "ctc.h"
#include "lattice.h"
#include "rows.h"
#include "simple.h"

ENTRY_POINT(lattice, Lattice)
ENTRY_POINT(simple_arcs, SimpleArcs)
ENTRY_POINT(simple_arcs_grad, SimpleArcsGrad)
ENTRY_POINT(row_arcs, RowArcs)
ENTRY_POINT(row_arcs_grad, RowArcsGrad)
ENTRY_POINT(joiner_hidden, JoinerHidden)
ENTRY_POINT(joiner_hidden_grad, JoinerHiddenGrad)
ENTRY_POINT(window_bounds, WindowBounds)
ENTRY_POINT(search_bounds, SearchBounds)
ENTRY_POINT(ctc, Ctc)

// This library has its own copy of the CUDA runtime, which must be told the device. It shares torch's primary context.
extern "C" __attribute__((visibility("default"))) int use_stream(int64_t device, cudaStream_t stream) {
  icefall::current_stream = stream;
  return cudaSetDevice(int(device));
}

extern "C" __attribute__((visibility("default"))) const char* describe_status(int status) {
  return status == icefall::kWrongArguments ? "wrong arguments" : cudaGetErrorString(cudaError_t(status));
}
