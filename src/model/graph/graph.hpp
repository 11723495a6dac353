#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "model/graph/features.hpp"
#include "model/graph/ops.hpp"

// A model as a flat list of calls. Its weights, traced names, placements, replay and memory all
// follow from this. Names are those of transformers' modules and parameters.
namespace goldshard::graph {

/// The result of the call with this index.
using ValueId = int;

struct Call {
  Operation op;
  std::string name;
  std::vector<ValueId> inputs;
  /// Of its result.
  Features features;
  /// The weight, and then any bias.
  std::vector<std::string> weights = {};
  /// The first name under which its result is traced, if there is one.
  std::string traced_as = {};
  bool feeds_columns = false;

  template <class T>
  [[nodiscard]] bool is() const {
    return std::holds_alternative<T>(op);
  }
};

struct Weight {
  std::string name;
  Shape shape;
  /// Those along `axis`. Every tensor rank has all of the other axes.
  Features features;
  int axis = 0;
  /// Whether each tensor rank applies it to other heads, or with sequence parallelism to other
  /// positions, so that they must add up its gradient.
  enum class Sees { all, own_heads, own_positions } sees = Sees::all;
  /// For a norm's gain: the value at which it does nothing.
  std::optional<double> neutral = {};
  /// Then it is a matrix or a bias for each expert, and expert ranks share out the first axis.
  bool is_of_experts = false;
  /// Whether layers use it in f32, whatever the run's dtype.
  bool is_wide = false;
  /// A buffer has no gradient and no update.
  bool is_buffer = false;

  [[nodiscard]] Slice held(const Layout& layout, int rank) const;
};

/// What a pipeline cannot cut: the embedding, a block, or the final norm with the output layer. It
/// reads only the output of the section before.
struct Section {
  ValueId begin;
  ValueId end;
  ValueId output;
};

inline constexpr const char* head_weight = "lm_head.weight";

struct Graph {
  std::vector<Call> calls;
  /// The token embedding's comes first. A tied weight appears only as that.
  std::vector<Weight> weights;
  std::vector<Section> sections;
  std::map<std::string, ValueId> traced;
  std::map<std::string, std::size_t> weight_index;

  /// Block i is named this, followed by i.
  std::string block_prefix;
  bool is_tied = false;
  /// The most query heads of any attention.
  std::int64_t heads = 0;
  /// Of each layer that has any.
  std::int64_t experts = 0;
  /// Whether the balancing loss applies, which is one of softmax routers.
  bool can_balance = false;
  /// The rows of a position embedding. Rotary positions have no limit.
  std::optional<std::int64_t> position_limit;
  /// Each `Rope::long_from`.
  std::set<std::int64_t> long_from;

  [[nodiscard]] const Weight& token_table() const { return weights.front(); }
  [[nodiscard]] std::int64_t vocabulary() const { return token_table().shape[0]; }
  [[nodiscard]] std::int64_t layers() const { return std::ssize(sections) - 2; }
  [[nodiscard]] const Call& input(const Call& call, int i = 0) const {
    return calls[call.inputs[i]];
  }

  /// Whether --linear-format or --quantize applies to it.
  [[nodiscard]] bool is_linear_in_block(const Call& call) const {
    return (call.is<Column>() || call.is<Row>()) && call.name.starts_with(block_prefix);
  }

  [[nodiscard]] const Weight& weight(const std::string& name) const;
  /// The call whose result is traced as `name`, or has a gradient or a choice of experts that
  /// is. Null if there is none.
  [[nodiscard]] const Call* find(const std::string& name) const;
  /// The traced name of a value, or else of the nearest one that it comes from.
  [[nodiscard]] const std::string& name_of(ValueId value) const;
};

/// "a.weight" for "a.weight", "a.weight.grad" and the like; nothing for other tensors.
[[nodiscard]] std::optional<std::string> parameter_of(const std::string& name);

}  // namespace goldshard::graph
