#pragma once

#include <cstdint>
#include <optional>

#include <goldshard/autodiff/variable.hpp>

#include "autodiff/record.hpp"
#include "autodiff/strict.hpp"
#include "core/rank_mark.hpp"
#include "tensor/group_set.hpp"

namespace goldshard {

using detail::Node;

/// Says that each rank of `group` finds only its own terms of a gradient, and how the graph shows
/// it.
struct LocalTerms {
  enum class Sign {
    /// The tensor leads to an op that adds the ranks' values.
    adds,
    /// It leads to one that takes them as parts of a larger tensor.
    feeds,
    /// It leads to an op whose other input is such a part.
    meets,
    /// That op is a matrix product, with the tensor on its left.
    multiplies,
  };

  GroupRef group;
  Sign sign;
  std::string op;
};

/// An op that has used a copy, though the graph does not show that the ranks of `group` split it.
struct CopyUse {
  GroupRef group;
  std::string op;
  /// A hash of its inputs and its gradient.
  std::int64_t work;
};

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

  /// Its crossing of `group`, or null.
  [[nodiscard]] const Crossing* crossing(const GroupRef& group) const;
  /// Whether its gradient is rounded here, and not passed on as terms.
  [[nodiscard]] bool rounds() const { return !from_terms || kind == OpKind::transfer; }
  /// What it is rounded to there.
  [[nodiscard]] DType gradient_dtype() const;
  /// Whether this op may have used other ranks' values of `input` without saying so.
  [[nodiscard]] bool may_have_exchanged(const Node& input) const {
    return kind == OpKind::unknown && exchanges != input.exchanges;
  }
  /// Whether its optimizer has been told that the ranks of `group` have different tokens.
  [[nodiscard]] bool is_data_parallel(const GroupRef& group) const {
    return data && lies_within(group, *data);
  }
  /// "tanh (f32[2, 3])", for errors.
  [[nodiscard]] std::string label() const;

  std::string name;
  Tensor value;
  /// Rises with every op. Backward goes by it, so ranks meet their collectives in the same order
  /// even where their graphs differ.
  std::int64_t position;
  /// `exchanges_so_far()` when it was made.
  std::int64_t exchanges = exchanges_so_far();
  OpKind kind = OpKind::local;
  /// A constant has those that have made it a part.
  std::vector<Crossing> crossings;
  Indexing indexing;
  bool needs_gradient = false;
  /// A parameter or a view of parameters, whose gradient is wanted in f32 whatever the dtype.
  bool is_of_parameter = false;
  /// It went into a copy, so it must be the same on all ranks.
  bool is_copied = false;
  /// Its gradient passes through a graph of its own.
  bool recomputes = false;

  std::vector<std::shared_ptr<Node>> inputs;
  // An input has neither.
  std::function<Gradients(const Tensor&)> from_rounded;
  std::function<Gradients(const Sum&)> from_terms;

  std::optional<Sum> gradient;
  /// Where the terms of `gradient` came from. Only strict mode keeps this.
  Sources sources;
  /// What must not be the same on two ranks that add their terms of `gradient`.
  std::vector<CopyUse> uses;
  /// For an input: the groups over which `gradient` is incomplete, unless the input is a shard.
  std::vector<LocalTerms> local_terms;
  /// Why `gradient` is wrong, if it is.
  std::string fault;
  /// How many optimizers will clear this parameter's gradient.
  int optimizers = 0;
  /// Their data group.
  std::optional<GroupRef> data;
  /// The pipeline that its gradient comes from.
  std::optional<GroupRef> stages;
  /// The groups of the tensor-parallel layers that hold it, whose ranks share their samples.
  std::vector<GroupRef> tensor_groups;
  /// Takes the place of folding its gradient between passes. It may be collective.
  std::function<void(std::optional<Sum>&)> lighten;
  /// Set if `value` is a weight that will be let go, and has to be fetched anew in backward.
  std::function<Tensor()> fetch;
  std::vector<std::function<void(const Tensor&)>> observers;
  RankMark writer;
};

/// The nodes that a backward pass visits, latest first.
using Tape = std::vector<Node*>;

/// `output`, and everything that it depends on and that needs a gradient.
[[nodiscard]] Tape tape_behind(const Node& output);

/// Comes before the rounding of an input's gradient `terms` to `dtype`, and throws if that would
/// give a wrong value. `held` is what the rank has of the input. Collective, as the rounding is.
void check_input_gradient(const Node& input, const Tensor& held, const Sum& terms, DType dtype);

}  // namespace goldshard
