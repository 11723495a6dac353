#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <goldshard/autodiff/variable.hpp>

// Strict mode: finds the places where a gradient is rounded in pieces that the dense run adds
// first. Each gradient keeps a list of the ops that gave it terms, which is checked when it is
// rounded.
namespace goldshard {

/// An op that has rounded its own gradient, and passed terms on.
struct Source {
  std::string op;
  /// The same wherever the same op is applied to the same values; 0 if that means nothing.
  std::int64_t work = 0;
  /// Which call of `backward` it was.
  std::int64_t pass = 0;
  /// The groups over which its terms add.
  std::vector<GroupRef> groups = {};
  /// Set if the dense run would not have rounded there.
  std::optional<DType> rounded_early = {};
  /// How many of its elements the views have brought to each element here.
  Tensor reach = {};
  /// Whether its result has another shape than the tensor that it gave the terms to.
  bool reshapes = false;
};

/// By a number of their own, since one source can arrive through many views.
using Sources = std::map<std::int64_t, Source>;

/// Keeps the `sources` of the nodes during one backward pass.
class SourceTracker {
 public:
  explicit SourceTracker(const std::vector<detail::Node*>& tape);

  void note_seed(detail::Node& output, std::optional<DType> rounded_early) const;
  /// `node` has given `terms` to its input number `index`.
  void note(const detail::Node& node, std::size_t index, const Sum& terms) const;

 private:
  std::int64_t pass_;
  std::unordered_map<const detail::Node*, std::int64_t> work_;
};

/// Throws InputError if rounding `terms`, the gradient of `node`, to `dtype` may give other bits
/// than in the dense run. Collective, as the rounding is.
void require_one_rounding(const detail::Node& node, const Sum& terms, DType dtype);

}  // namespace goldshard
