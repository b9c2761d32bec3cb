// The scores of hotwords and n-gram models. ../scorers/automaton.py and fusion.py describe them, and do the same.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace icefall {

constexpr int32_t kBlank = 0;
constexpr int32_t kNone = -1;
constexpr size_t kMaxScorers = 4;

struct Automaton {  // a row of the table that ../search/native.py passes
  int64_t start;
  const int32_t *symbol_of, *first_arcs, *symbols;
  const float* scores;
  const int32_t* targets;
  const float* backoff_scores;
  const int32_t* backoff_targets;
  const float *word_end_scores, *ends_word;  // both may be null

  // Moves `state` on, and returns the token's score.
  float step(int32_t& state, int32_t token) const {
    const int32_t symbol = symbol_of[token];
    float score = ends_word ? word_end_scores[state] * ends_word[token] : 0;
    int64_t arc = symbol;  // the root has every symbol
    for (; state != 0; score += backoff_scores[state], state = backoff_targets[state]) {
      const int32_t* stop = symbols + first_arcs[state + 1];
      const int32_t* found = std::lower_bound(symbols + first_arcs[state], stop, symbol);
      if (found == stop || *found != symbol) continue;
      arc = found - symbols;
      break;
    }
    state = targets[arc];
    return score + scores[arc];
  }

  // Adds `weight` times every token's score to `total` (V,). `work` has room for V + 1 values.
  void add_token_scores(int32_t state, float weight, int64_t vocab_size, float* total, float* work) const {
    write_symbol_scores(state, 0, work);
    for (int64_t token = 0; token < vocab_size; ++token) total[token] += weight * work[symbol_of[token]];
    if (const float word_end = ends_word ? weight * word_end_scores[state] : 0; word_end != 0)
      for (int64_t token = 0; token < vocab_size; ++token) total[token] += word_end * ends_word[token];
  }

 private:
  // The root writes first, and each longer context overwrites the symbols that it knows.
  void write_symbol_scores(int32_t state, float backed_off, float* out) const {
    const int32_t stop = first_arcs[state + 1];
    if (state == 0) {
      for (int32_t arc = 0; arc < stop; ++arc) out[arc] = backed_off + scores[arc];
      return;
    }
    write_symbol_scores(backoff_targets[state], backed_off + backoff_scores[state], out);
    for (int32_t arc = first_arcs[state]; arc < stop; ++arc) out[symbols[arc]] = backed_off + scores[arc];
  }
};

using States = std::array<int32_t, kMaxScorers>;

struct Fusion {
  const Automaton* automata;
  const double* weights;
  int64_t count;
  double token_bonus;

  explicit operator bool() const { return count > 0 || token_bonus != 0; }

  States start() const {
    States states{};
    for (int64_t i = 0; i < count; ++i) states[i] = static_cast<int32_t>(automata[i].start);
    return states;
  }

  // The scorers' weighted sum, without the token bonus.
  double step(States& states, int32_t token) const {
    double score = 0;
    for (int64_t i = 0; i < count; ++i) score += weights[i] * automata[i].step(states[i], token);
    return score;
  }

  double finish(States states) const { return step(states, kBlank); }  // blank's id stands for the sentence end

  void token_scores(const States& states, int64_t vocab_size, float* total, float* work) const {
    std::fill_n(total, vocab_size, static_cast<float>(token_bonus));
    for (int64_t i = 0; i < count; ++i)
      automata[i].add_token_scores(states[i], static_cast<float>(weights[i]), vocab_size, total, work);
    total[kBlank] = 0;
  }
};

}  // namespace icefall
