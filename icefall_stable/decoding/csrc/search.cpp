// Searches a batch. Each thread steps its share of the utterances together.
#include "network.h"

using namespace icefall;

namespace {

struct Results {
  int64_t capacity;
  int32_t *counts, *tokens, *frames;  // (N,), (N, capacity), (N, capacity)
  float* log_probs;                   // (N, capacity)

  // The count is -1 for scores that are not finite. If it is above the capacity, the tokens are not written.
  void write(int64_t utterance, const Search& search) const {
    const Path& path = search.winner();
    counts[utterance] = search.failed ? -1 : path.length;
    if (path.length > capacity) return;
    int64_t place = utterance * capacity + path.length;
    for (int32_t at = path.last; at != kNone; at = search.emissions[at].previous) {
      --place;
      tokens[place] = search.emissions[at].token;
      frames[place] = search.emissions[at].frame;
      log_probs[place] = search.emissions[at].log_prob;
    }
  }
};

}  // namespace

// am is (N, T, J), contiguous. network.h describes the weights, and searches.h the options.
EXPORT int search_batch(const float* am, const int64_t* lengths, int64_t batch, int64_t max_frames, int64_t joiner_dim,
                        const float* embedding, const float* taps, const float* decoder_panels,
                        const float* decoder_bias, const float* output_panels, const float* output_bias,
                        int64_t decoder_dim, int64_t vocab_size, int64_t context_size, int64_t method, int64_t width,
                        int64_t num_choices, int64_t max_steps, double beam, int64_t capacity, int32_t* counts,
                        int32_t* tokens, int32_t* frames, float* log_probs) {
  const Network network{embedding, taps, {decoder_panels, decoder_bias, decoder_dim, round_up(joiner_dim, kPanel)},
                        {output_panels, output_bias, joiner_dim, round_up(vocab_size, kPanel)}, vocab_size};
  const Options options{Method(method), context_size, size_t(width), size_t(num_choices), max_steps, beam};
  const Results results{capacity, counts, tokens, frames, log_probs};
  const int64_t shares = std::min<int64_t>(batch, thread_count);

  return parallel_tasks(shares, [&](int64_t share) {
    const auto utterance = [&](size_t own) { return share + int64_t(own) * shares; };
    std::vector<Search> searches;
    while (utterance(searches.size()) < batch) searches.emplace_back(options, lengths[utterance(searches.size())]);

    Scorer scorer(network, options);
    std::vector<Scorer::Request> requests;
    do {
      requests.clear();
      for (size_t own = 0; own < searches.size(); ++own) {
        Search& search = searches[own];
        search.advance();
        for (const Path& path : search.requests)
          requests.push_back({&search, &path, am + (utterance(own) * max_frames + search.frame()) * joiner_dim});
      }
      scorer.answer(requests);
    } while (!requests.empty());

    for (size_t own = 0; own < searches.size(); ++own) results.write(utterance(own), searches[own]);
  });
}
