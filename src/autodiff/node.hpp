#pragma once

#include <cstdint>
#include <optional>

#include <goldshard/autodiff/variable.hpp>

#include "core/rank_mark.hpp"

namespace goldshard {

using detail::Node;

/// What a `Variable` points to: one entry of the tape.
struct detail::Node {
  Node(std::string op_name, Tensor result);
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  [[nodiscard]] static const std::shared_ptr<Node>& of(const Variable& x) { return x.node_; }
  [[nodiscard]] static Variable wrap(std::shared_ptr<Node> node) {
    return Variable(std::move(node));
  }

  /// Comes before any write. Throws InputError if another rank has written here.
  void claim();

  std::string name;
  Tensor value;
  /// Rises with every op. Backward goes by it, so ranks meet their collectives in the same order
  /// even where their graphs differ.
  std::int64_t position;
  bool needs_gradient = false;
  /// A parameter or a view of parameters, whose gradient is wanted in f32 whatever the dtype.
  bool is_of_parameter = false;

  std::vector<std::shared_ptr<Node>> inputs;
  // An input has neither.
  std::function<Gradients(const Tensor&)> from_rounded;
  std::function<Gradients(const Sum&)> from_terms;

  std::optional<Sum> gradient;
  std::vector<std::function<void(const Tensor&)>> observers;
  RankMark writer;
};

}  // namespace goldshard
