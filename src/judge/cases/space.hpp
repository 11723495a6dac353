#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

// What a search for hard cases may vary, and how it draws one case.
namespace goldshard::cases {

/// A size, an option, or the kind of values that an input has.
struct Knob {
  enum class Kind { size, option, values };

  std::string name;
  Kind kind = Kind::size;
  /// In ascending order. Only a size has them.
  std::vector<std::int64_t> sizes = {};
  /// The plainest is first.
  std::vector<std::string> words = {};
  /// Whether it stays at its first word unless the user asks for more.
  bool is_closed = false;
  /// Whether the user has listed its sizes, so that each must be tried.
  bool is_listed = false;
  /// The word that a case's line leaves out.
  std::string plain = words.empty() ? "" : words[0];

  [[nodiscard]] std::size_t count() const;
  [[nodiscard]] std::string word(std::size_t index) const;
};

[[nodiscard]] Knob size_knob(std::string name, std::int64_t least, std::int64_t most,
                             std::int64_t step = 1);

struct Case {
  /// For each knob, the place of its size or word.
  std::vector<std::size_t> picks;
  /// Of the inputs' values.
  std::uint64_t seed = 0;
};

/// A case's word for each knob.
using Words = std::map<std::string, std::string>;

struct Space {
  std::vector<Knob> knobs;
  /// How much work a case is, where 1 is the most that one may be.
  std::function<double(const Case&)> cost = {};
  std::uint64_t seed = 0;
  /// The user's number of cases.
  std::optional<std::int64_t> count = {};
  /// If it is set, the space is one case, whose values have this seed.
  std::optional<std::uint64_t> only = {};

  /// Applies a user's choices, such as "dtype=f16|bf16 D=64|128 T=1..4096 window=any". A case's
  /// line is such a text. Throws InputError on a name or a value that it cannot use.
  void narrow(const std::string& choices);

  [[nodiscard]] Words words(const Case& own) const;
  /// The choices that give just this case.
  [[nodiscard]] std::string line(const Case& own) const;
  /// After this many cases, each knob has had each of its hard values.
  [[nodiscard]] std::int64_t round() const;
  [[nodiscard]] Case draw(std::int64_t number) const;
};

/// The same numbers on every machine, which the standard's distributions do not promise.
class Dice {
 public:
  explicit Dice(std::uint64_t seed, std::uint64_t stream = 0);
  [[nodiscard]] std::uint64_t next();
  [[nodiscard]] std::int64_t below(std::int64_t bound);
  [[nodiscard]] bool one_in(std::int64_t times) { return below(times) == 0; }

 private:
  std::uint64_t state_;
};

}  // namespace goldshard::cases
