// The weights that a layer's products read, and the gradients of their adapters, for ten matrices in one launch:
//
//   W' = W + s up down      d up = s dW' down^T      d down = s up^T dW'
//
// The sum is made in float32 and rounded once, so a change that is smaller than a rounding step still counts on average.
#include "../../../csrc/cuda/columns.h"

namespace icefall {
namespace working_weights {

constexpr int kMatrices = 10;

struct Adapter {
  int64_t rows, width, rank;  // a matrix without rows fills the table, and one with a rank of 0 is only rounded
  double scale;
  const float *up, *down;  // (rows, rank) and (rank, width)
};

// The tasks of all matrices, numbered in a row.
template <class Table>
struct Numbered : Table {
  int64_t starts[kMatrices + 1];

  __device__ int matrix_of(int64_t task) const {
    int index = 0;
    _Pragma("unroll") for (int i = 1; i < kMatrices; ++i) index += task >= starts[i];
    return index;
  }
};

template <class Table>
int launch_table(void (*kernel)(Numbered<Table>), const Table& table) {
  Numbered<Table> p{table, {}};
  for (int i = 0; i < kMatrices; ++i) {
    const auto& matrix = table.matrices[i];
    if (matrix.width % kPack || (matrix.rank && matrix.rows % kPack)) return kWrongArguments;
    p.starts[i + 1] = p.starts[i] + matrix.tasks();
  }
  return p.starts[kMatrices] > kMaxBlocks ? kWrongArguments : launch(kernel, p.starts[kMatrices], kMaxThreads, p);
}

// A thread takes 8 rows and 8 columns.
constexpr int kTileRows = kMaxThreads / kWarp * kPack, kTileColumns = kWarp * kPack;

template <class T>
struct Merge {
  struct Matrix : Adapter {
    const float* weight;  // null for zeros
    T* merged;

    ANYWHERE int64_t tasks() const { return pieces(rows, kTileRows) * pieces(width, kTileColumns); }
  } matrices[kMatrices];
};

template <class T>
KERNEL merge_kernel(const Numbered<Merge<T>> p) {
  const int index = p.matrix_of(blockIdx.x);
  const auto m = p.matrices[index];
  const int64_t task = blockIdx.x - p.starts[index];
  const unsigned across = unsigned(pieces(m.width, kTileColumns));
  const int64_t row = unsigned(task) / across * kTileRows + threadIdx.x / kWarp * kPack;
  const int64_t column = unsigned(task) % across * kTileColumns + threadIdx.x % kWarp * kPack;
  if (row >= m.rows || column >= m.width) return;
  Pack sums[kPack] = {};
  FOR_PACK(i) if (m.weight && row + i < m.rows) sums[i] = load_pack(m.weight + (row + i) * m.width + column);
  for (int r = 0; r < m.rank; ++r) {
    const Pack down = load_pack(m.down + r * m.width + column);
    FOR_PACK(i) {
      const float up = float(m.scale) * m.up[(row + i) * m.rank + r];
      FOR_PACK(j) sums[i][j] += up * down[j];
    }
  }
  FOR_PACK(i) if (row + i < m.rows) store_pack(m.merged + (row + i) * m.width + column, sums[i]);
}

// A line is a row of dW' for `up`, and a column for `down`. A block takes 512 lines, two for each thread, and
// multiplies 128 values of each by the other factor.
constexpr int kLines = 2 * kMaxThreads, kSpan = 128, kRanks = 16;

template <class T>
struct Gradients {
  struct Matrix : Adapter {
    const T* grad;
    float *of_up, *of_down;  // zeros at first

    ANYWHERE int64_t tasks_for_up() const { return pieces(rows, kLines) * pieces(width, kSpan); }
    ANYWHERE int64_t tasks() const { return tasks_for_up() + pieces(width, kLines) * pieces(rows, kSpan); }
  } matrices[kMatrices];
};

template <class T>
__device__ Pack load_column(const T* from, int64_t width) {
  Pack pack;
  FOR_PACK(i) pack[i] = float(from[i * width]);
  return pack;
}

template <class T>
KERNEL gradients_kernel(const Numbered<Gradients<T>> p) {
  __shared__ StoredPack<float> factor[kSpan][kRanks / kPack];
  __shared__ float results[kLines][kRanks + 1];
  const int index = p.matrix_of(blockIdx.x);
  const auto m = p.matrices[index];
  const int64_t task = blockIdx.x - p.starts[index];
  const bool is_up = task < m.tasks_for_up();
  const int rank = int(m.rank), all_lines = int(is_up ? m.rows : m.width), length = int(is_up ? m.width : m.rows);
  const int own = int(is_up ? task : task - m.tasks_for_up()), spans = int(pieces(length, kSpan));
  const int line = own / spans * kLines, lines = smaller(kLines, all_lines - line);
  const int start = own % spans * kSpan, span = smaller(kSpan, length - start);
  for (int first = 0; first < rank; first += kRanks) {
    const int ranks = smaller(kRanks, rank - first);
    for (int item = threadIdx.x; item < span * kRanks; item += kMaxThreads) {
      const int64_t k = item / kRanks, r = item % kRanks;
      const float* from = is_up ? m.down + (first + r) * m.width + start + k : m.up + (start + k) * rank + first + r;
      factor[k][r / kPack].values[r % kPack] = r < ranks ? float(m.scale) * *from : 0;
    }
    __syncthreads();
    float sums[2][kRanks] = {};
    for (int k = 0; k < span && int(threadIdx.x) < lines; k += kPack) {
      Pack grads[2];
      _Pragma("unroll") for (int half = 0; half < 2; ++half) {
        const int64_t at = line + smaller(int(threadIdx.x) + half * kMaxThreads, lines - 1);
        grads[half] = is_up ? load_pack(m.grad + at * m.width + start + k)
                            : load_column(m.grad + (start + k) * m.width + at, m.width);
      }
      FOR_PACK(i) _Pragma("unroll") for (int r = 0; r < kRanks; ++r) {
        const float value = factor[k + i][r / kPack].values[r % kPack];
        sums[0][r] += grads[0][i] * value, sums[1][r] += grads[1][i] * value;
      }
    }
    // Through shared memory, so that neighbouring threads add to neighbouring addresses.
    _Pragma("unroll") for (int r = 0; r < kRanks; ++r)
      results[threadIdx.x][r] = sums[0][r], results[threadIdx.x + kMaxThreads][r] = sums[1][r];
    __syncthreads();
    for (int item = threadIdx.x; item < kLines * kRanks; item += kMaxThreads) {
      const int64_t at = is_up ? item / kRanks : item % kLines, r = is_up ? item % kRanks : item / kLines;
      float* to = is_up ? m.of_up + (line + at) * rank + first + r : m.of_down + (first + r) * m.width + line + at;
      if (at < lines && r < ranks) atomicAdd(to, results[at][r]);
    }
  }
}

template <class T>
int run(const Merge<T>& p) {
  return launch_table(merge_kernel<T>, p);
}

template <class T>
int run(const Gradients<T>& p) {
  return launch_table(gradients_kernel<T>, p);
}

}  // namespace working_weights
}  // namespace icefall

GPU_ENTRY_POINT(merge_weights, working_weights::Merge)
GPU_ENTRY_POINT(adapter_gradients, working_weights::Gradients)
