#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/autodiff/variable.hpp>
#include <goldshard/core/slice.hpp>
#include <goldshard/tensor/views.hpp>

namespace goldshard {

namespace detail {
struct Masters;
}

/// How a `Parameter` is stored, sharded and trained.
struct ParameterOptions {
  /// The dtype in which layers use it. By default that of the value given.
  std::optional<DType> dtype = {};
  /// Which part of the global weight this is. By default all of it.
  std::optional<Slice> slice = {};
  /// Groups whose other ranks hold other elements of the weight.
  std::vector<GroupRef> split_over = {};
  /// Groups whose ranks hold the same elements but use them on different data, so that their terms
  /// add: norms under sequence parallelism, or a weight tied across pipeline stages. The ranks
  /// must start from the same values. Leave out the group of a `DataParallel` or a `Zero1`, which
  /// they know.
  std::vector<GroupRef> summed_over = {};
  /// For the ranks of `summed_over`.
  EqualTerms equal_terms = EqualTerms::error;
  /// Whether it starts frozen: see `freeze`.
  bool frozen = false;
};

/// A named weight: an f32 master, and the copy in the working dtype that layers use.
/// Copies refer to the same parameter, which is how weights are tied.
class Parameter {
 public:
  /// `value` is this rank's shard. Throws InputError unless the working dtype is a float type of 16
  /// bits or more.
  Parameter(std::string name, const Tensor& value, ParameterOptions options = {});

  /// Optimizers, their state and error messages know the parameter by this name.
  [[nodiscard]] const std::string& name() const;
  /// Which part of the unsharded weight this is.
  [[nodiscard]] const Slice& slice() const;
  /// The options that it was made with. `frozen` is also set by `freeze`.
  [[nodiscard]] const ParameterOptions& options() const;

  /// f32, or f64 if that is the working dtype. Throws InputError under `Zero3`: see `held`.
  [[nodiscard]] Tensor master() const;
  /// The part of the master that this rank holds: all of `slice()`, except under `Zero3`.
  [[nodiscard]] Shard held() const;
  /// The master, rounded to the working dtype. Under `Zero3` both throw InputError unless the
  /// parameter is `Gathered`.
  [[nodiscard]] Tensor value() const;
  operator const Variable&() const;  // NOLINT(google-explicit-constructor)

  /// Replaces the master. Ops that have already run keep the old value.
  void assign(const Tensor& master) const;

  /// The unrounded terms of the gradient, unless `backward` has not reached this parameter and no
  /// other rank adds to it. A frozen parameter has none.
  [[nodiscard]] std::optional<Sum> grad_terms() const;
  /// Those terms, rounded to the master's dtype. Each call is collective over the groups that they
  /// lie on, and those of shards that it met. Data-parallel ranks add theirs only in a step: see
  /// `StepReport::gradients`. Throws InputError if the parameter is frozen.
  [[nodiscard]] Tensor grad() const;
  /// Drops the gradient's terms, as an optimizer's step does.
  void clear_grad() const;

  friend bool operator==(const Parameter&, const Parameter&) = default;

 private:
  friend struct detail::Masters;
  friend class Gathered;
  struct State;
  std::shared_ptr<State> state_;
};

using Parameters = std::vector<Parameter>;

/// Both lists, one after the other.
[[nodiscard]] Parameters operator+(Parameters a, const Parameters& b);

/// Makes the parameters constants from now on, like `requires_grad_(False)` in PyTorch. Backward
/// computes and sends nothing for a frozen parameter, and skips the ops that lead only to such
/// parameters. An optimizer keeps no state for it, and neither updates nor decays it. Shards that
/// are cut from it later are frozen too.
///
/// Throws InputError if an optimizer already trains one of them.
void freeze(const Parameters& parameters);

/// While it lives, parameters that `Zero3` has shared out are whole, and layers can use them.
/// Making it is an all-gather of each. Backward gathers a linear layer's weight again by itself.
/// Other parameters are left as they are.
class Gathered {
 public:
  [[nodiscard]] explicit Gathered(const Parameters& parameters);

 private:
  std::vector<std::shared_ptr<const void>> holds_;
};

}  // namespace goldshard
