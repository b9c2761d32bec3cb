#include "columns.h"

namespace icefall {

template <class T>
struct ColumnSums {
  static constexpr int kSums = 1;
  int64_t rows, width;
  const T* x;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const Pack values = load_pack(x + row * width + column);
    FOR_PACK(i) sum[0][i] += values[i];
  }
};

}  // namespace icefall

COLUMNS_ENTRY_POINT(column_sums, ColumnSums)
