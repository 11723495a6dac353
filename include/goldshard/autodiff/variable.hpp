#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/tensor.hpp>

namespace goldshard {

namespace detail {
struct Node;
}

/// What to do when ranks whose gradient terms add have applied the same op to the same values.
enum class EqualTerms {
  /// Throw InputError: the dense run would have that term once, and not once for each rank.
  error,
  /// Add them, because the ranks have different data, which may happen to be equal.
  add,
};

/// A tensor that remembers how it was computed. Copies refer to the same variable.
///
/// A gradient is one `Sum` over the terms from all of a variable's uses, and is rounded once.
/// `backward` writes to the variables that it reaches, so each rank needs its own: the second
/// rank of a world to write to one gets an InputError.
class Variable {
 public:
  /// An input whose gradient is wanted.
  explicit Variable(Tensor value);

  [[nodiscard]] Tensor value() const;
  [[nodiscard]] const Shape& shape() const;
  [[nodiscard]] DType dtype() const;

  /// An input's gradient from all calls of `backward` so far; zeros if none has reached it.
  /// If the input went into a sharded layer or was multiplied by a shard, each call is collective.
  [[nodiscard]] Tensor grad() const;
  void clear_grad() const;

  /// Shows `observer` this variable's gradient when `backward` reaches it. That changes no result,
  /// but may take a collective, so all ranks ask for it or none.
  void on_gradient(std::function<void(const Tensor&)> observer) const;

 private:
  friend struct detail::Node;
  explicit Variable(std::shared_ptr<detail::Node> node);

  std::shared_ptr<detail::Node> node_;
};

/// An input that needs no gradient.
[[nodiscard]] Variable constant(Tensor value);

/// Runs the ops behind `output` in reverse, starting from `seed` as its gradient.
///
/// Collective over the groups of the region ops and sharded layers on the way. Throws InputError if
/// it finds that the graph counts a gradient once for each rank or loses some ranks' parts of it,
/// and CommError if the ranks would add the gradients of different tensors.
void backward(const Variable& output, const Tensor& seed);
/// The same for a scalar, with a seed of 1.
void backward(const Variable& output);

/// `block(x)`, of which only the input and the result are kept. Backward runs the block again, with
/// any collectives in it, and gives the very same gradients (Chen et al. 2016). Besides `x`, the
/// block may use only parameters, inputs and constants, and what it refers to must live until then.
[[nodiscard]] Variable recompute(const std::function<Variable(const Variable&)>& block,
                                 const Variable& x);

/// The terms that an op adds to the gradient of each of its inputs.
using Gradients = std::vector<Sum>;

/// Defines an op that computes. `derivative` gets the result's gradient, rounded to its dtype, and
/// returns a `Sum` for each input, in that input's shape. The terms of a constant or frozen input
/// are never evaluated.
[[nodiscard]] Variable record(std::string name, Tensor result, const std::vector<Variable>& inputs,
                              std::function<Gradients(const Tensor&)> derivative);

/// Defines an op that only moves values. `derivative` gets the gradient's terms, unrounded.
[[nodiscard]] Variable record_view(std::string name, Tensor result,
                                   const std::vector<Variable>& inputs,
                                   std::function<Gradients(const Sum&)> derivative);

}  // namespace goldshard
