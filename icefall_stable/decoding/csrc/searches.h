// The transducer searches, each for one utterance; ../search/plain.py has the same ones in Python.
// A search runs until it needs scores that it lacks and leaves requests for them, so that one matrix product can serve
// many utterances.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "fusion.h"

namespace icefall {

enum Method { kGreedy, kBeam, kModifiedBeam, kFastBeam };

struct Options {
  Method method;
  int64_t context_size;
  size_t width;        // paths that survive a frame
  size_t num_choices;  // best symbols after a context that a search looks at
  int64_t max_steps;   // per frame: tokens in greedy search, expansions in beam search
  double beam;         // of fast beam search
  Fusion fusion;
};

struct Choice {
  int32_t symbol;
  float log_prob;
  float score;  // with the fusion's
};

struct Emission {
  int32_t previous, token, frame;
  float log_prob;
};

// Token sequences are told apart by 64-bit hashes. A frame compares thousands at most, so they do not collide.
struct Path {
  double score = 0;
  double bonus = 0;       // the fusion's part of the score
  uint64_t sequence = 0;  // hash of all tokens
  uint64_t context = 0;   // hash of those that the decoder sees
  uint64_t future = 0;    // hash of the context and the states, which decide all later scores
  States states{};
  int32_t last = kNone;   // index of the newest emission
  int32_t length = 0;
};

inline uint64_t hash_with(uint64_t hash, int32_t token) {  // SplitMix64's mixing function
  hash += 0x9e3779b97f4a7c15u * static_cast<uint64_t>(token + 1);
  hash = (hash ^ (hash >> 30)) * 0xbf58476d1ce4e5b9u;
  hash = (hash ^ (hash >> 27)) * 0x94d049bb133111ebu;
  return hash ^ (hash >> 31);
}

inline bool is_better(const Path& a, const Path& b) { return a.score > b.score; }

// Paths with distinct token sequences.
class PathSet {
  std::unordered_map<uint64_t, size_t> index_;

 public:
  std::vector<Path> paths;

  // Adds the probabilities of equal sequences, and keeps the likelier one's times.
  void merge(const Path& path) {
    const auto [entry, is_new] = index_.try_emplace(path.sequence, paths.size());
    if (is_new) return paths.push_back(path);
    Path& kept = paths[entry->second];
    const double gap = std::fabs(path.score - kept.score);
    if (is_better(path, kept)) kept = path;
    kept.score += std::log1p(std::exp(-gap));
  }

  size_t best() const { return std::min_element(paths.begin(), paths.end(), is_better) - paths.begin(); }

  void remove(size_t position) {
    index_[paths.back().sequence] = position;
    index_.erase(paths[position].sequence);
    paths[position] = paths.back();
    paths.pop_back();
  }

  void clear() {
    index_.clear();
    paths.clear();
  }
};

class Search {
 public:
  std::vector<Path> requests;  // whose contexts need scoring at frame()
  bool failed = false;

  explicit Search(const Options& options) : options_(options), paths_(1) {
    paths_[0].states = options.fusion.start();
  }

  const Options& options() const { return options_; }
  int64_t frame() const { return frame_; }

  // Runs up to the frame `end`, or until there are requests.
  void advance(int64_t end) {
    requests.clear();
    while (!failed && frame_ < end && finish_frame()) {
      ++frame_;
      steps_ = 0;
      slots_.clear();
      choices_.clear();
      if (emissions_.size() > 2 * live_emissions_ + 256) drop_dead_emissions();
    }
  }

  // Where a request's answer goes: blank, then the best symbols in descending order.
  Choice* choices(const Path& path) { return &choices_[slots_.at(path.future)]; }

  // The tokens that the decoder sees, oldest first. Before the first token comes blank, and before that nothing.
  void context_tokens(const Path& path, int32_t* tokens) const {
    int64_t position = options_.context_size;
    for (int32_t at = path.last; position > 0 && at != kNone; at = emissions_[at].previous)
      tokens[--position] = emissions_[at].token;
    if (position > 0) tokens[--position] = kBlank;
    std::fill(tokens, tokens + position, kNone);
  }

  double final_bonus(const Path& path, bool ended) const { return ended ? options_.fusion.finish(path.states) : 0; }

  // Fast beam search ranks paths by their score, and the others by the score per token, as in icefall.
  double divisor(const Path& path) const {
    return options_.method == kFastBeam ? 1 : path.length + options_.context_size;
  }

  std::vector<const Path*> ranked(bool ended) const {
    std::vector<const Path*> order;
    if (failed) return order;
    std::vector<double> merits;
    for (const Path& path : paths_) {
      order.push_back(&path);
      merits.push_back((path.score + final_bonus(path, ended)) / divisor(path));
    }
    const auto merit = [&](const Path* path) { return merits[path - paths_.data()]; };
    std::stable_sort(order.begin(), order.end(), [&](const Path* a, const Path* b) { return merit(a) > merit(b); });
    return order;
  }

  int32_t size(const Path& path) const { return path.length - forgotten_; }

  // Each output has room for size(path) values.
  void write(const Path& path, int32_t* tokens, int32_t* frames, float* log_probs) const {
    for (int32_t place = size(path), at = path.last; place-- > 0; at = emissions_[at].previous) {
      tokens[place] = emissions_[at].token;
      frames[place] = emissions_[at].frame;
      log_probs[place] = emissions_[at].log_prob;
    }
  }

  // Keeps only the paths at these ranks of an utterance that goes on, and stops reporting their first tokens.
  void forget(const int64_t* ranks, int64_t count, int32_t num_tokens) {
    const std::vector<const Path*> order = ranked(false);
    std::vector<bool> wanted(paths_.size());
    for (int64_t i = 0; i < count; ++i) wanted[order[ranks[i]] - paths_.data()] = true;
    for (size_t i = 0; i < paths_.size(); ++i)
      if (wanted[i]) finished_.paths.push_back(paths_[i]);
    keep_finished();
    forgotten_ += num_tokens;
  }

 private:
  struct Extension {
    double score;
    const Path* path;
    const Choice *choice, *last_choice;
  };

  const Options options_;
  int64_t frame_ = 0, steps_ = 0;
  int32_t forgotten_ = 0;  // tokens at the start of every path that are no longer reported
  std::vector<Emission> emissions_;
  size_t live_emissions_ = 0;  // at the last count
  std::vector<Path> paths_;  // the survivors of the last frame
  std::unordered_map<uint64_t, size_t> slots_;  // this frame's futures, and their places in choices_
  std::vector<Choice> choices_;
  std::vector<Extension> extensions_;
  PathSet open_, finished_;

  // Each returns false if it must wait for scores, and is then called again.
  bool finish_frame() {
    switch (options_.method) {
      case kGreedy: return greedy_frame();
      case kBeam: return beam_frame();
      case kModifiedBeam: return modified_beam_frame();
      default: return fast_beam_frame();
    }
  }

  bool greedy_frame() {
    for (Path& path = paths_[0]; steps_ < options_.max_steps; ++steps_) {
      if (!request(path)) return false;
      const Choice best = choices(path)[1];
      path = extended(path, best);
      if (best.symbol == kBlank) break;
    }
    return true;
  }

  // One symbol per frame. The best extensions are chosen first and merged afterwards, so the beam may shrink.
  bool modified_beam_frame() {
    if (!request_survivors()) return false;
    list_extensions();
    for (size_t taken = 0; taken < options_.width && !extensions_.empty(); ++taken)
      finished_.merge(take_best_extension());
    keep_finished();
    return true;
  }

  // One symbol per frame. Of the paths with the same future, only the best goes on.
  bool fast_beam_frame() {
    if (!request_survivors()) return false;
    list_extensions();
    std::vector<Path>& states = finished_.paths;
    while (states.size() < options_.width && !extensions_.empty()) {
      const Path path = take_best_extension();
      if (!states.empty() && path.score < states[0].score - options_.beam) break;
      const auto same_state = [&](const Path& other) { return other.future == path.future; };
      if (std::none_of(states.begin(), states.end(), same_state)) states.push_back(path);
    }
    keep_finished();
    return true;
  }

  // Any number of tokens per frame: expand the best open path until enough finished ones beat it (Graves, 2012).
  bool beam_frame() {
    if (steps_ == 0) {
      if (!request_survivors()) return false;
      open_.clear();
      for (const Path& path : paths_) open_.merge(path);
    }
    for (; steps_ < options_.max_steps; ++steps_) {
      const size_t best = open_.best();
      const Path path = open_.paths[best];
      const auto beats = [&](const Path& other) { return is_better(other, path); };
      if (size_t(std::count_if(finished_.paths.begin(), finished_.paths.end(), beats)) >= options_.width) break;
      if (!request(path)) return false;
      open_.remove(best);
      const Choice* options = choices(path);
      finished_.merge(extended(path, options[0]));
      for (size_t rank = 1; rank <= options_.num_choices; ++rank)
        if (options[rank].symbol != kBlank) open_.merge(extended(path, options[rank]));
    }
    std::sort(finished_.paths.begin(), finished_.paths.end(), is_better);
    finished_.paths.resize(std::min(options_.width, finished_.paths.size()));
    keep_finished();
    return true;
  }

  // True if the path's future was asked for earlier in this frame.
  bool request(const Path& path) {
    if (!slots_.try_emplace(path.future, choices_.size()).second) return true;
    choices_.resize(choices_.size() + 1 + options_.num_choices);
    requests.push_back(path);
    return false;
  }

  bool request_survivors() {
    for (const Path& path : paths_) request(path);
    return requests.empty();
  }

  Path extended(Path path, Choice choice) {
    path.score += choice.score;
    if (choice.symbol == kBlank) return path;
    emissions_.push_back({path.last, choice.symbol, static_cast<int32_t>(frame_), choice.log_prob});
    path.last = static_cast<int32_t>(emissions_.size() - 1);
    path.length += 1;
    path.sequence = hash_with(path.sequence, choice.symbol);
    path.context = 0;
    int32_t at = path.last;
    for (int64_t seen = 0; seen < options_.context_size && at != kNone; ++seen, at = emissions_[at].previous)
      path.context = hash_with(path.context, emissions_[at].token);
    path.bonus += choice.score - choice.log_prob;
    options_.fusion.step(path.states, choice.symbol);
    path.future = path.context;
    for (int64_t i = 0; i < options_.fusion.count; ++i) path.future = hash_with(path.future, path.states[i]);
    return path;
  }

  static bool is_worse(const Extension& a, const Extension& b) { return a.score < b.score; }

  // A path's choices are sorted, so the heap holds only the best that each path has left.
  void list_extensions() {
    extensions_.clear();
    for (const Path& path : paths_) {
      const Choice* options = choices(path);
      extensions_.push_back({path.score + options[1].score, &path, options + 1, options + options_.num_choices});
    }
    std::make_heap(extensions_.begin(), extensions_.end(), is_worse);
  }

  Path take_best_extension() {
    std::pop_heap(extensions_.begin(), extensions_.end(), is_worse);
    const Extension best = extensions_.back();
    extensions_.pop_back();
    if (const Choice* next = best.choice + 1; next <= best.last_choice) {
      extensions_.push_back({best.path->score + next->score, best.path, next, best.last_choice});
      std::push_heap(extensions_.begin(), extensions_.end(), is_worse);
    }
    return extended(*best.path, *best.choice);
  }

  // Keeps those that a path still reports or has in its context. An emission always comes after its predecessor.
  void drop_dead_emissions() {
    std::vector<int32_t> place(emissions_.size(), kNone);
    for (const Path& path : paths_) {
      int64_t wanted = size(path) + options_.context_size;
      for (int32_t at = path.last; wanted-- > 0 && at != kNone && place[at] == kNone; at = emissions_[at].previous)
        place[at] = 0;
    }
    const auto moved = [&](int32_t at) { return at == kNone ? kNone : place[at]; };
    live_emissions_ = 0;
    for (size_t at = 0; at < emissions_.size(); ++at) {
      if (place[at] == kNone) continue;
      place[at] = static_cast<int32_t>(live_emissions_);
      Emission& kept = emissions_[live_emissions_++] = emissions_[at];
      kept.previous = moved(kept.previous);
    }
    emissions_.resize(live_emissions_);
    for (Path& path : paths_) path.last = moved(path.last);
  }

  void keep_finished() {
    paths_.swap(finished_.paths);
    finished_.clear();
  }
};

}  // namespace icefall
