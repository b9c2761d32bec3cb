// The usual lines of an ARPA file to numbers. ../scorers/arpa.py reads whatever this declines, and names the faults.
#include <cmath>
#include <string_view>
#include <unordered_map>

#include "runtime.h"

namespace {

// Takes the next field off the line. It is empty if there is none.
std::string_view next_field(std::string_view& line) {
  const auto is_space = [](char c) { return c == ' ' || c == '\t'; };
  const auto first = std::find_if_not(line.begin(), line.end(), is_space);
  const auto stop = std::find_if(first, line.end(), is_space);
  const std::string_view field = line.substr(first - line.begin(), stop - first);
  line.remove_prefix(stop - line.begin());
  return field;
}

// Such as -1.25 and -3e-05. The C library's parser depends on the locale, and not every compiler has from_chars.
bool parse_decimal(std::string_view field, double& value) {
  if (const size_t mark = field.find('e'); mark != field.npos) {
    const std::string_view power = field.substr(mark + 1);
    double exponent;
    if (power.find_first_of("e.") != power.npos || !parse_decimal(power, exponent)) return false;
    if (std::abs(exponent) > 99 || !parse_decimal(field.substr(0, mark), value)) return false;
    value *= std::pow(10.0, exponent);
    return true;
  }
  const bool negative = !field.empty() && field[0] == '-';
  double digits = 0, divisor = 1;
  bool any_digit = false, after_point = false;
  for (const char c : field.substr(negative)) {
    if (c == '.' && !after_point) {
      after_point = true;
      continue;
    }
    if (c < '0' || c > '9') return false;
    digits = 10 * digits + (c - '0');
    if (after_point) divisor *= 10;
    any_digit = true;
  }
  value = (negative ? -digits : digits) / divisor;
  return any_digit && field.size() < 100;
}

}  // namespace

// `text` is `count` lines of n-grams of one order. `words` is the vocabulary, separated by spaces, and `word_symbols`
// has a symbol for each. Fills symbols (order, count) and values (2, count), and sets `converted` if it took all.
EXPORT int convert_arpa_lines(const char* text, int64_t text_size, int64_t count, int64_t order, const char* words,
                              int64_t words_size, const int64_t* word_symbols, int64_t* symbols, double* values,
                              bool* converted) {
  *converted = false;
  return icefall::parallel_tasks(1, [&](int64_t) {
    std::unordered_map<std::string_view, int64_t> vocabulary;
    for (std::string_view rest(words, words_size); !rest.empty();) vocabulary[next_field(rest)] = *word_symbols++;
    std::string_view rest(text, text_size);
    for (int64_t row = 0; row < count; ++row) {
      std::string_view line = rest.substr(0, rest.find('\n'));
      rest.remove_prefix(std::min(rest.size(), line.size() + 1));
      if (!parse_decimal(next_field(line), values[row])) return;
      for (int64_t place = 0; place < order; ++place) {
        const auto found = vocabulary.find(next_field(line));
        if (found == vocabulary.end()) return;
        symbols[place * count + row] = found->second;
      }
      const std::string_view backoff = next_field(line);
      if (!parse_decimal(backoff.empty() ? "0" : backoff, values[count + row]) || !next_field(line).empty()) return;
    }
    *converted = true;
  });
}
