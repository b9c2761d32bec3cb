// The stateless decoder and the joiner, for the few rows that a search step has.
#pragma once

#include <unordered_map>
#include <vector>

#include "runtime.h"
#include "searches.h"
#include "simd.h"

namespace icefall {

constexpr int64_t kPanel = 16;  // output columns stored together; ../search/native.py packs the weights

// y = x W' + b, with W stored as (outputs / kPanel, inputs, kPanel). Each row's result is the same in any batch.
struct Linear {
  const float *panels, *bias;
  int64_t inputs, outputs;  // outputs is padded to whole panels

  void operator()(const float* x, int64_t rows, float* y) const {
    for (int64_t column = 0; column < outputs; column += kPanel)
      for (int64_t row = 0; row < rows; row += kTileRows)
        tile<kTileRows>(rows - row, x + row * inputs, column, y + row * outputs + column);
  }

 private:
  static constexpr int kVectors = kPanel / kLanes<float>;
  static constexpr int kTileRows = 12 / kVectors;  // twelve sums leave four registers for the operands

  template <int Rows>
  void tile(int64_t rows, const float* x, int64_t column, float* y) const {
    if constexpr (Rows > 1)
      if (rows < Rows) return tile<Rows - 1>(rows, x, column, y);
    const float* panel = panels + column * inputs;
    Floats sums[Rows * kVectors];
#pragma GCC unroll 12
    for (int i = 0; i < Rows * kVectors; ++i) sums[i] = load(bias + column + i % kVectors * kLanes<float>);
    for (int64_t k = 0; k < inputs; ++k, panel += kPanel)
#pragma GCC unroll 12
      for (int i = 0; i < Rows * kVectors; ++i)
        sums[i] += x[i / kVectors * inputs + k] * load(panel + i % kVectors * kLanes<float>);
#pragma GCC unroll 12
    for (int i = 0; i < Rows * kVectors; ++i) store(y + i / kVectors * outputs + i % kVectors * kLanes<float>, sums[i]);
  }
};

struct Network {
  const float* token_tables;  // (context, V, E): what a token adds to the decoder's output from each position
  Linear decoder_proj, output;
  int64_t vocab_size;
  bool decoder_relu, joiner_relu;  // otherwise the decoder has no activation, and the joiner has tanh
};

// Writes blank's log-probability and the `count` best. False if any logit is not finite.
inline bool best_choices(const float* logits, int64_t size, size_t count, Choice* choices) {
  Choice* const best = choices + 1;
  const auto insert = [&](size_t place, int32_t symbol) {
    for (; place > 0 && logits[symbol] > best[place - 1].log_prob; --place) best[place] = best[place - 1];
    best[place] = {symbol, logits[symbol]};
  };
  for (size_t symbol = 0; symbol < count; ++symbol) insert(symbol, symbol);
  for (int64_t symbol = count; symbol < size; ++symbol)
    if (logits[symbol] > best[count - 1].log_prob) insert(count - 1, symbol);

  const float top = best[0].log_prob;
  Floats total{}, check{};
  for_vectors<float>(size, [&](int64_t i, int64_t n) {
    total += vexp(load(logits + i, n, -kInfinity<float>) - top);
    check += (load(logits + i, n) - top) * 0.f;
  });
  const float log_total = std::log(sum_lanes(total));
  choices[0] = {kBlank, logits[kBlank]};
  for (size_t rank = 0; rank <= count; ++rank) choices[rank].log_prob = choices[rank].log_prob - top - log_total;
  return sum_lanes(check) == 0;
}

// Answers requests. The decoder sees only a context, so its output is computed once for each.
class Joiner {
 public:
  struct Request {
    Search* search;
    const Path* path;
    const float* am;  // (J,): the projected encoder output at the search's frame
  };

  Joiner(const Network& network, const Options& options)
      : network_(network), options_(options), tokens_(options.context_size) {}

  void answer(const std::vector<Request>& requests) {
    run_decoder(requests);
    const Linear& output = network_.output;
    float* const hidden = at_least(hidden_, kChunk * output.inputs);
    float* const logits = at_least(logits_, kChunk * output.outputs);
    for (size_t first = 0; first < requests.size(); first += kChunk) {
      const int64_t rows = std::min(kChunk, requests.size() - first);
      for (int64_t row = 0; row < rows; ++row) {
        const float *am = requests[first + row].am, *lm = &lm_[offsets_[first + row]];
        for_vectors<float>(output.inputs, [&](int64_t i, int64_t n) {
          const Floats sum = load(am + i, n) + load(lm + i, n);
          store(hidden + row * output.inputs + i, network_.joiner_relu ? vmax(Floats{}, sum) : vtanh(sum), n);
        });
      }
      output(hidden, rows, logits);
      for (int64_t row = 0; row < rows; ++row) {
        const auto [search, path, am] = requests[first + row];
        const float* own = logits + row * output.outputs;
        search->failed |= !best_choices(own, network_.vocab_size, options_.num_choices, search->choices(*path));
      }
    }
  }

 private:
  static constexpr size_t kChunk = 48;  // rows whose activations stay in cache together
  static constexpr size_t kMaxContexts = 4096;

  const Network& network_;
  const Options& options_;
  std::unordered_map<uint64_t, size_t> known_;  // contexts, and their places in lm_
  std::vector<size_t> offsets_;                 // in lm_, for each request
  std::vector<int32_t> tokens_;
  std::vector<float> lm_, decoder_out_, hidden_, logits_;

  static float* at_least(std::vector<float>& buffer, size_t size) {
    if (buffer.size() < size) buffer.resize(size);
    return buffer.data();
  }

  void run_decoder(const std::vector<Request>& requests) {
    if (known_.size() > kMaxContexts) known_.clear();
    const Linear& projection = network_.decoder_proj;
    const size_t before = known_.size();
    float* row = at_least(decoder_out_, requests.size() * projection.inputs);
    offsets_.clear();
    for (const Request& request : requests) {
      const auto [entry, is_new] = known_.try_emplace(request.path->context, known_.size() * projection.outputs);
      offsets_.push_back(entry->second);
      if (!is_new) continue;
      request.search->context_tokens(*request.path, tokens_.data());
      sum_tables(row);
      row += projection.inputs;
    }
    float* const lm = at_least(lm_, known_.size() * projection.outputs);
    projection(decoder_out_.data(), known_.size() - before, lm + before * projection.outputs);
  }

  // A missing token adds nothing.
  void sum_tables(float* out) const {
    const int64_t dim = network_.decoder_proj.inputs;
    for_vectors<float>(dim, [&](int64_t i, int64_t n) {
      Floats sum{};
      for (size_t position = 0; position < tokens_.size(); ++position)
        if (const int64_t token = tokens_[position]; token != kNone)
          sum += load(network_.token_tables + (position * network_.vocab_size + token) * dim + i, n);
      store(out + i, network_.decoder_relu ? vmax(Floats{}, sum) : sum, n);
    });
  }
};

}  // namespace icefall
