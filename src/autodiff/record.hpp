#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <goldshard/autodiff/variable.hpp>
#include <goldshard/tensor/group_ref.hpp>

// What the library's own ops tell `backward` about themselves, so that it can check a graph.
namespace goldshard {

enum class OpKind {
  /// From the public `record`: it may communicate, and may mark its gradients as partial.
  unknown,
  local,
  /// Its gradients do not depend on its inputs.
  addition,
  /// Its result depends on indices that are no input.
  lookup,
  slice,
  take,
  /// Moves values between ranks. It has to round their gradient, which the dense run does not.
  transfer,
};

/// How the ranks of a group hold a tensor.
enum class Held {
  /// Each has all of it, and all of its gradient.
  whole,
  /// Each has all of it, and some terms of its gradient.
  copies,
  /// Each has other values.
  parts,
};

/// What an op takes and gives. A parameter has only a `to`.
struct Crossing {
  GroupRef group;
  Held from;
  Held to;
  /// Of a copy.
  EqualTerms equal_terms = EqualTerms::error;
  /// False if the result is a constant on some rank, which then does not come here in backward.
  bool reaches_all = true;
};

/// What an op has done with the indices of its tensor, of which a rank may hold only some.
struct Indexing {
  /// A hash of those that it has picked.
  std::int64_t picks = 0;
  /// Set if it has drawn a dropout mask without a slice, which is right among these world ranks.
  std::optional<std::vector<int>> mask_fits = {};
  /// Set if it has numbered the positions itself, from here on.
  std::optional<std::int64_t> first_position = {};
  /// Whether it has taken its positions for the whole sequence.
  bool needs_all_positions = false;
};

[[nodiscard]] Variable record(OpKind kind, std::string name, Tensor result,
                              const std::vector<Variable>& inputs,
                              std::function<Gradients(const Tensor&)> derivative);
[[nodiscard]] Variable record_view(OpKind kind, std::string name, Tensor result,
                                   const std::vector<Variable>& inputs,
                                   std::function<Gradients(const Sum&)> derivative);

/// Notes `crossing` on the op that has just made `result`, and returns that.
Variable crossed(const Crossing& crossing, const Variable& result);

/// The same for its `indexing`.
Variable indexed(const Indexing& indexing, const Variable& result);

/// How an op keeps a weight for backward. Calling the result may be collective.
[[nodiscard]] std::function<Tensor()> saved(const Variable& weight);

/// `backward` in one of a pipeline's `stages`. In all but the last, the next has rounded `seed`.
void backward_in_stage(const Variable& output, const Tensor& seed, const GroupRef& stages);

}  // namespace goldshard
