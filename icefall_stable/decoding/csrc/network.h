// The stateless decoder and the joiner, for the few rows that a search step has.
#pragma once

#include <unordered_map>
#include <utility>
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

// Turns logits into log-probabilities. False if any is not finite.
inline bool log_softmax(float* logits, int64_t size) {
  Floats tops = broadcast(-kInfinity<float>), total{}, check{};
  for_vectors<float>(size, [&](int64_t i, int64_t n) { tops = vmax(tops, load(logits + i, n, -kInfinity<float>)); });
  const float top = max_lanes(tops);
  for_vectors<float>(size, [&](int64_t i, int64_t n) {
    total += vexp(load(logits + i, n, -kInfinity<float>) - top);
    check += (load(logits + i, n) - top) * 0.f;
  });
  const float log_total = std::log(sum_lanes(total));
  for (int64_t symbol = 0; symbol < size; ++symbol) logits[symbol] = logits[symbol] - top - log_total;
  return sum_lanes(check) == 0;
}

// Writes blank, and the `count` symbols with the best scores.
inline void best_choices(const float* log_probs, const float* scores, int64_t size, size_t count, Choice* choices) {
  Choice* const best = choices + 1;
  const auto insert = [&](size_t place, int32_t symbol) {
    for (; place > 0 && scores[symbol] > best[place - 1].score; --place) best[place] = best[place - 1];
    best[place] = {symbol, log_probs[symbol], scores[symbol]};
  };
  for (size_t symbol = 0; symbol < count; ++symbol) insert(symbol, symbol);
  for (int64_t symbol = count; symbol < size; ++symbol)
    if (scores[symbol] > best[count - 1].score) insert(count - 1, symbol);
  choices[0] = {kBlank, log_probs[kBlank], scores[kBlank]};
}

// Answers requests. The decoder sees only a context, so its output is computed once for each.
class Joiner {
 public:
  struct Request {
    Search* search;
    const Path* path;
    const float* am;  // (J,): the projected encoder output at the search's frame
  };

  Joiner(const Network& network, const Options& options, size_t num_searches)
      : network_(network), options_(options), tokens_(options.context_size) {
    size_t slots = 1;
    while (options.fusion && slots < 4 * num_searches * options.width && slots * network.vocab_size < kMaxBonuses)
      slots *= 2;
    bonus_hashes_.resize(slots);
    bonuses_.resize(slots * network.vocab_size);
  }

  void answer(const std::vector<Request>& requests) {
    assign_rows(requests);
    run_decoder();
    const Linear& output = network_.output;
    float* const hidden = at_least(hidden_, kChunk * output.inputs);
    float* const logits = at_least(logits_, rows_.size() * output.outputs);
    for (size_t first = 0; first < rows_.size(); first += kChunk) {
      const int64_t count = std::min(kChunk, rows_.size() - first);
      for (int64_t row = 0; row < count; ++row) {
        const float *am = rows_[first + row].am, *lm = &lm_[offsets_[first + row]];
        for_vectors<float>(output.inputs, [&](int64_t i, int64_t n) {
          const Floats sum = load(am + i, n) + load(lm + i, n);
          store(hidden + row * output.inputs + i, network_.joiner_relu ? vmax(Floats{}, sum) : vtanh(sum), n);
        });
      }
      output(hidden, count, logits + first * output.outputs);
      for (size_t row = first; row < first + count; ++row)
        rows_[row].search->failed |= !log_softmax(logits + row * output.outputs, network_.vocab_size);
    }
    for (size_t i = 0; i < requests.size(); ++i) choose(requests[i], logits + row_of_[i] * output.outputs);
  }

 private:
  static constexpr size_t kChunk = 48;  // rows whose activations stay in cache together
  static constexpr size_t kMaxContexts = 4096;
  static constexpr size_t kMaxBonuses = 1 << 20;

  const Network& network_;
  const Options& options_;
  std::unordered_map<uint64_t, size_t> known_;  // contexts, and their places in lm_
  std::vector<Request> rows_;                   // the requests that the joiner runs for
  std::vector<size_t> row_of_;                  // for each request
  std::vector<size_t> offsets_;                 // in lm_, for each row
  std::vector<int32_t> tokens_;
  std::vector<float> lm_, decoder_out_, hidden_, logits_, scores_, work_, bonuses_;
  std::vector<uint64_t> bonus_hashes_;  // of the states whose scores lie in each row of bonuses_

  static float* at_least(std::vector<float>& buffer, size_t size) {
    if (buffer.size() < size) buffer.resize(size);
    return buffer.data();
  }

  // A search's requests lie together. Those that differ only in the scorers' states share a row.
  void assign_rows(const std::vector<Request>& requests) {
    rows_.clear();
    row_of_.clear();
    size_t first_own = 0;
    for (const Request& request : requests) {
      if (options_.fusion.count == 0 || (!rows_.empty() && rows_.back().search != request.search))
        first_own = rows_.size();
      size_t row = first_own;
      while (row < rows_.size() && rows_[row].path->context != request.path->context) ++row;
      if (row == rows_.size()) rows_.push_back(request);
      row_of_.push_back(row);
    }
  }

  // The fusion scores every token before the best are taken, so that it can bring one in.
  void choose(const Request& request, const float* log_probs) {
    const int64_t size = network_.vocab_size;
    const float* scores = log_probs;
    if (options_.fusion) {
      float* const fused = at_least(scores_, size);
      const float* const bonuses = token_bonuses(*request.path);
      for (int64_t symbol = 0; symbol < size; ++symbol) fused[symbol] = log_probs[symbol] + bonuses[symbol];
      scores = fused;
    }
    best_choices(log_probs, scores, size, options_.num_choices, request.search->choices(*request.path));
  }

  // A path keeps its states for several frames, so their scores are kept too, in a slot that their hash picks.
  const float* token_bonuses(const Path& path) {
    const int64_t size = network_.vocab_size;
    uint64_t hash = 1;
    for (int64_t i = 0; i < options_.fusion.count; ++i) hash = hash_with(hash, path.states[i]);
    const size_t slot = hash & (bonus_hashes_.size() - 1);
    float* const bonuses = &bonuses_[slot * size];
    if (std::exchange(bonus_hashes_[slot], hash) != hash)
      options_.fusion.token_scores(path.states, size, bonuses, at_least(work_, size + 1));
    return bonuses;
  }

  void run_decoder() {
    if (known_.size() > kMaxContexts) known_.clear();
    const Linear& projection = network_.decoder_proj;
    const size_t before = known_.size();
    float* row = at_least(decoder_out_, rows_.size() * projection.inputs);
    offsets_.clear();
    for (const Request& request : rows_) {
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
