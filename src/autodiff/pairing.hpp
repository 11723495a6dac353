#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include "autodiff/node.hpp"

namespace goldshard {

/// Makes sure that the ranks that meet over a gradient mean the same tensor.
///
/// No forward call pairs the ranks' copies or scatters, and backward meets them in the order in
/// which each rank made its ops. So the ranks compare the tensor's bits, which they all hold. Only
/// if the tape has twins, with the same bits, must they also agree on the graph around those.
/// Across calls, they must take up tensors in the same order of making.
class Pairing {
 public:
  explicit Pairing(Tape tape);

  /// Comes before `node` rounds `terms`, or gathers them. Collective over the same groups.
  void check(const Node& node, const Sum& terms);
  /// The part of that which concerns `node` itself, and not its terms.
  void check_identity(const Node& node, const Sum& terms);

 private:
  void check_over(const GroupRef& group, const Node& node);
  [[nodiscard]] std::int64_t bits_of(const Node& node);
  [[nodiscard]] std::int64_t outline(const Node& node, const std::vector<const Node*>& twins);

  Tape tape_;
  std::map<std::string, std::vector<const Node*>> by_label_;
  std::unordered_map<const Node*, std::int64_t> bits_;
};

}  // namespace goldshard
