// Starts, advances and reads batches of searches. ../search/native.py owns them between the calls.
#include "network.h"

using namespace icefall;

// searches.h describes the options. The automata and their weights must outlive the searches.
EXPORT int start_searches(int64_t method, int64_t context_size, int64_t width, int64_t num_choices, int64_t max_steps,
                          double beam, const Automaton* automata, const double* weights, int64_t num_scorers,
                          double token_bonus, int64_t batch, Search** searches) {
  const Fusion fusion{automata, weights, num_scorers, token_bonus};
  const Options options{Method(method), context_size, size_t(width), size_t(num_choices), max_steps, beam, fusion};
  return parallel_tasks(1, [&](int64_t) { std::generate_n(searches, batch, [&] { return new Search(options); }); });
}

EXPORT void free_search(Search* search) { delete search; }

// am is (N, T, J), contiguous; network.h describes the weights. Each thread steps its share of the searches together.
EXPORT int advance_searches(Search** searches, const float* am, const int64_t* lengths, int64_t batch,
                            int64_t max_frames, int64_t joiner_dim, const float* token_tables,
                            const float* decoder_panels, const float* decoder_bias, const float* output_panels,
                            const float* output_bias, int64_t decoder_dim, int64_t vocab_size, int64_t decoder_relu,
                            int64_t joiner_relu) {
  const Linear decoder_proj{decoder_panels, decoder_bias, decoder_dim, round_up(joiner_dim, kPanel)};
  const Linear output{output_panels, output_bias, joiner_dim, round_up(vocab_size, kPanel)};
  const Network network{token_tables, decoder_proj, output, vocab_size, decoder_relu != 0, joiner_relu != 0};
  const int64_t shares = std::min<int64_t>(batch, thread_count);

  return parallel_tasks(shares, [&](int64_t share) {
    std::vector<int64_t> first_frames;
    for (int64_t n = share; n < batch; n += shares) first_frames.push_back(searches[n]->frame());
    Joiner joiner(network, searches[share]->options(), first_frames.size());
    std::vector<Joiner::Request> requests;
    do {
      requests.clear();
      for (int64_t n = share; n < batch; n += shares) {
        Search& search = *searches[n];
        const int64_t first = first_frames[n / shares];
        search.advance(first + lengths[n]);
        for (const Path& path : search.requests)
          requests.push_back({&search, &path, am + (n * max_frames + search.frame() - first) * joiner_dim});
      }
      joiner.answer(requests);
    } while (!requests.empty());
  });
}

// sizes (N, count) gets the token counts of each search's best paths, and -1 where it has no more. Unless they are
// null, the other outputs get those paths one after another; scores has the three numbers of a `Candidate` for each.
EXPORT int read_paths(const Search** searches, int64_t batch, int64_t count, int64_t ended, int32_t* sizes,
                      double* scores, int32_t* tokens, int32_t* frames, float* log_probs) {
  return parallel_tasks(1, [&](int64_t) {
    std::fill_n(sizes, batch * count, -1);
    for (int64_t n = 0, written = 0; n < batch; ++n) {
      const Search& search = *searches[n];
      const std::vector<const Path*> paths = search.ranked(ended);
      for (int64_t rank = 0; rank < std::min<int64_t>(count, paths.size()); ++rank) {
        const Path& path = *paths[rank];
        sizes[n * count + rank] = search.size(path);
        if (!scores) continue;
        *scores++ = path.score - path.bonus;
        *scores++ = path.bonus + search.final_bonus(path, ended);
        *scores++ = search.divisor(path);
        search.write(path, tokens + written, frames + written, log_probs + written);
        written += search.size(path);
      }
    }
  });
}

EXPORT int forget_paths(Search* search, const int64_t* kept_ranks, int64_t count, int64_t num_tokens) {
  return parallel_tasks(1, [&](int64_t) { search->forget(kept_ranks, count, static_cast<int32_t>(num_tokens)); });
}
