#pragma once

#include <functional>
#include <string>
#include <vector>

#include "judge/cases/op_cases.hpp"
#include "judge/cases/values.hpp"
#include "judge/ops/op.hpp"

namespace goldshard::cases {

/// A case while it is being made.
struct Draft : OpCase {
  Words words;
  std::uint64_t seed = 0;
  /// What "..." and "(...)" stand for in the inputs' shapes.
  Letters runs = {};

  /// Normal values in the case's dtype, or of the kind that the knob of this name has.
  [[nodiscard]] Tensor floats(const std::string& name, const Shape& shape,
                              Domain domain = {}) const;
  /// The same for i64 below `bound`.
  [[nodiscard]] Tensor integers(const std::string& name, const Shape& shape,
                                std::int64_t bound) const;
  /// Whether the case has that optional input.
  [[nodiscard]] bool has(const std::string& input) const;
  /// The word of a knob that is no option of the op. Throws InputError unless it is one of these.
  [[nodiscard]] const std::string& choice(const std::string& name,
                                          const std::vector<std::string>& known) const;
};

/// What an op's suite needs besides its entry. The entry gives a size for each letter that has no
/// knob here, and values for each float input that `finish` does not set.
struct Recipe {
  std::vector<Knob> knobs = {};
  /// Letters that `bind` sets, and that so get no knob.
  std::vector<std::string> derived = {};
  std::function<void(Draft&)> bind = {};
  std::function<void(Draft&)> finish = {};
};

[[nodiscard]] Recipe recipe_of(const std::string& op);

/// Beyond the counts that 16 bits hold.
inline constexpr std::int64_t longest_axis = 66'000;

[[nodiscard]] Knob option_knob(std::string name, std::vector<std::string> words);
/// One that stays at its first word unless the user asks for more. "off" leaves an option out.
[[nodiscard]] Knob closed_knob(std::string name, std::vector<std::string> words);

}  // namespace goldshard::cases
