#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include "autodiff/node.hpp"

namespace goldshard {

/// Makes sure that the ranks that meet over a gradient mean the same tensor.
/// pairing.cpp says how.
class Pairing {
 public:
  explicit Pairing(Tape tape);

  /// Comes before `node` rounds `terms`, or gathers them. Collective over the same groups.
  void check(const Node& node, const Sum& terms);
  /// The part of that which concerns `node` itself, and not its terms.
  void check_identity(const Node& node, const Sum& terms);

 private:
  void check_over(const GroupRef& group, const Node& node);
  [[nodiscard]] std::int64_t value_hash(const Node& node);
  [[nodiscard]] std::int64_t graph_hash(const Node& node, const std::vector<const Node*>& twins);

  Tape tape_;
  std::map<std::string, std::vector<const Node*>> by_label_;
  std::unordered_map<const Node*, std::int64_t> value_hashes_;
};

}  // namespace goldshard
