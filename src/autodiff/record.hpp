#pragma once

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
};

[[nodiscard]] Variable record(OpKind kind, std::string name, Tensor result,
                              const std::vector<Variable>& inputs,
                              std::function<Gradients(const Tensor&)> derivative);
[[nodiscard]] Variable record_view(OpKind kind, std::string name, Tensor result,
                                   const std::vector<Variable>& inputs,
                                   std::function<Gradients(const Sum&)> derivative);

/// Notes `crossing` on the op that has just made `result`, and returns that.
Variable crossed(const Crossing& crossing, const Variable& result);

/// How an op keeps a weight for backward. Calling the result may be collective.
[[nodiscard]] std::function<Tensor()> saved(const Variable& weight);

/// `backward`, from a gradient that the rank to which `output` was sent has rounded.
void backward_from_receiver(const Variable& output, const Tensor& gradient);

}  // namespace goldshard
