#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/nn/attention.hpp>
#include <goldshard/nn/block_formats.hpp>
#include <goldshard/nn/functions.hpp>
#include <goldshard/nn/mma.hpp>
#include <goldshard/nn/quantize.hpp>
#include <goldshard/optim/rules.hpp>

#include "judge/bounds/sums.hpp"
#include "judge/statistics/grants.hpp"
#include "parallel/layout.hpp"
#include "tensor/source.hpp"

// The table of ops. `op` judges one call of an entry, and `compare` a whole step of such calls.
namespace goldshard {

using NamedTensors = std::map<std::string, Tensor>;

/// The gradient of `out`. An op that finds it also gives <input>.grad for each float input.
inline constexpr const char* upstream_name = "out.grad";

inline constexpr int max_op_ranks = 1024;
inline constexpr double layer_norm_eps = 1e-5;
inline constexpr double rms_norm_eps = 1e-6;

/// Which keys query i of T sees among S: up to i + S - T, up to i, or all.
enum class Causality { bottom_right, top_left, none };

/// Each op reads a few of these, and lists them in `Op::options`.
struct OpSettings {
  std::optional<int> ranks = {};
  std::optional<DType> out_dtype = {};
  ReduceOp reduce = ReduceOp::sum;
  Algorithm algorithm = Algorithm::exact;
  int root = 0;
  std::optional<double> eps = {};
  std::optional<double> scale = {};
  Causality causality = Causality::bottom_right;
  std::optional<std::int64_t> window = {};
  std::optional<double> softcap = {};
  /// Whether attention's axes are [B, H, T, D].
  bool heads_first = false;
  double theta = 10000;
  std::int64_t position = 0;
  RotaryPairs pairs = RotaryPairs::halves;
  double label_smoothing = 0;
  Quantization quantization = {};
  bool saturate = false;
  std::optional<BlockFormat> format = {};
  ScaleRule scale_rule = ScaleRule::ocp;
  bool swizzle = false;
  std::optional<Hardware> hardware = {};
  AdamW adamw = {};
  std::int64_t step = 1;
  Allowed allowed = {};
  /// These two are of attention, and have no flag. A query that has no key gives zeros, unless
  /// `keyless` is added to all its scores instead, in f32.
  DropoutOptions dropout = {};
  std::optional<double> keyless = {};

  [[nodiscard]] AdamW adamw_rule() const {
    AdamW rule = adamw;
    rule.eps = eps.value_or(adamw.eps);
    return rule;
  }
};

/// One rank of a dumped run.
struct DumpedRank {
  Layout layout = {};
  int rank = 0;
  /// Which part of a tensor a rank holds.
  std::function<Slice(const std::string& name, int rank)> locate = {};

  [[nodiscard]] std::vector<Range> held(const std::string& name, int axis) const {
    return locate(name, rank).ranges(axis);
  }
  [[nodiscard]] int index(Axis axis) const { return layout.index(rank, axis); }
  [[nodiscard]] DumpedRank peer(Axis axis, int coordinate) const {
    return {layout, layout.peer(rank, axis, coordinate), locate};
  }
};

/// What a call has as a part of a training step. A call of `op` has none of it.
struct Placement {
  /// The run's. A dump may have more digits than the run used, or fewer, so each input counts as
  /// rounded to it once.
  std::optional<DType> dtype = {};
  bounds::SumForm sums = {};
  /// The σ that inputs come with, for an op that is steep enough to need it.
  NamedTensors stddevs = {};
  /// Whether noisy samples follow those errors too, which show all that is linear in them.
  bool is_sampled = false;
  /// Each tensor rank's part of the axis that ranks split.
  std::vector<Range> shards = {};
  /// For a mistake: the rank that makes it.
  DumpedRank rank = {};
};

using bounds::Bounded;
using bounds::Factor;

/// An op's inputs, checked against its table entry, and its settings.
struct OpCall {
  NamedTensors inputs;
  OpSettings settings;
  int ranks = 1;
  /// Of `out`.
  DType dtype = DType::f32;
  /// Whether the kernel's `out` has no more digits than the first input's dtype holds.
  bool has_narrow_out = false;
  /// Those of the op's `extras` that the kernel has.
  std::set<std::string> extras = {};
  /// The results that are needed, if not all are.
  std::set<std::string> wanted = {};
  Placement placement = {};
  /// Of the whole product, if this is a tile of one.
  std::optional<std::int64_t> columns = {};
  /// Whether the formula of an op without tiles gives only a small part of each result, or nothing
  /// if it has no small part.
  bool is_probe = false;

  [[nodiscard]] bool wants(const std::string& name) const {
    return wanted.empty() || wanted.contains(name);
  }
  /// The dtype in which the kernel gets that input.
  [[nodiscard]] DType dtype_of(const std::string& name) const {
    return placement.dtype.value_or(inputs.at(name).dtype());
  }
  /// In a probe, the first few rows of `x`. Otherwise all.
  [[nodiscard]] Tensor probed(const Tensor& x) const;
  /// On one rank, with every float in f32.
  [[nodiscard]] OpCall in_f32() const;
  /// That input for a formula, with the errors that it comes with; and with its rounding too.
  [[nodiscard]] Bounded as_given(const std::string& name) const;
  [[nodiscard]] Bounded operand(const std::string& name) const;
  [[nodiscard]] bool has(const std::string& name) const { return inputs.contains(name); }
  [[nodiscard]] const Tensor& operator[](const std::string& name) const { return inputs.at(name); }
};

struct OpInput {
  enum class Kind {
    /// f32, f16 or bf16.
    real,
    integer,
    any,
  };

  std::string name;
  /// "..., N": a letter stands for one size in all of an op's inputs, and so does "..." for
  /// several. "(...)" may also stand for none, and "*" for any shape. R is the number of ranks.
  std::string shape;
  Kind kind = Kind::real;
  bool optional = false;
};

/// An op's outputs before their last rounding, as the least careful kernel that is still correct
/// would compute them. An output that must be exact is left out.
using Results = std::map<std::string, Bounded>;

/// The formula of an op that rounds nothing but its result.
[[nodiscard]] inline Results exact(const OpCall& /*call*/) {
  return {};
}

[[nodiscard]] inline OpInput optional_input(std::string name, std::string shape) {
  return {std::move(name), std::move(shape), OpInput::Kind::real, true};
}

/// A hypothesis about a wrong kernel.
struct Mistake {
  std::string cause;
  /// Completes "It matches what you get if". A "{}" stands for an epsilon, which is fitted.
  std::string claim;
  /// The results that it changes, given the call in f32, and any epsilon in its settings.
  std::function<NamedTensors(OpCall)> outcome;
  /// Whether a kernel that matches it closely fails, even within its tolerance.
  bool is_telltale = false;
  /// Whether it may be one factor for the whole result, and then names what `scaled` only measures.
  bool is_factor = false;
  /// Whether `compare` tries it only on the call's own results, as it is too faint to show later.
  bool is_local = false;
};
using Mistakes = std::vector<Mistake>;

/// Most mistakes are the right op on a wrong call.
template <class Run>
[[nodiscard]] Mistake wrong_call(Run run, std::string cause, std::string claim,
                                 const std::function<void(OpCall&)>& edit) {
  return {std::move(cause), std::move(claim), [=](OpCall call) {
            edit(call);
            return run(call, Group());
          }};
}

struct Tiling;

struct Op {
  std::string name;
  std::string summary;
  /// By default `out` has the dtype of the first.
  std::vector<OpInput> inputs;
  /// The command line's options that it takes, besides --ranks and --allow.
  std::vector<std::string> options;
  /// Every rank makes this call, and what rank 0 returns is the result.
  std::function<NamedTensors(const OpCall&, const Group&)> run;
  /// The textbook's, with `stored` where unfused kernels write to memory. It shares no code with
  /// `run`, so each checks the other.
  std::function<Results(const OpCall&)> formula;
  /// Its usual faults, given the call and the kernel's results.
  std::function<Mistakes(const OpCall&, const NamedTensors&)> mistakes = {};
  /// The inputs that would show more, if a tolerance is as large as its result.
  std::string advice = "inputs whose terms do not cancel, or a wider dtype";
  /// Results that only the formula gives. They are judged if a kernel has them.
  std::vector<std::string> extras = {};
  /// Of `out` by default, if that is not the first input's.
  std::optional<DType> dtype = {};
  /// Results that a kernel may give as bytes and in any shape. They are judged by their values.
  std::vector<std::string> codes = {};
  /// Whether even the sign of a zero counts.
  bool demands_bits = false;
  /// Sentences for the report, given the call, our results and any of the kernel's.
  std::vector<std::string> (*remarks)(const OpCall&, const NamedTensors&,
                                      const NamedTensors&) = nullptr;
  /// Puts zeros where a kernel may leave anything in its results. Ours have zeros there.
  void (*clear_unspecified)(const OpCall&, NamedTensors&) = nullptr;
  /// Into tiles of about so many elements, unless it has plain rows.
  std::vector<Tiling> (*tilings)(const OpCall&, std::int64_t) = nullptr;
  /// Whether its formula is much quicker if its sums understate their errors.
  bool can_understate = false;

  [[nodiscard]] bool is_exact() const {
    const auto* plain = formula.target<decltype(&exact)>();
    return plain != nullptr && *plain == exact;
  }
};

// A file for each family.
[[nodiscard]] std::vector<Op> product_ops();
[[nodiscard]] std::vector<Op> elementary_ops();
[[nodiscard]] Op cast_op();
[[nodiscard]] Op block_quantize_op();
[[nodiscard]] Op scaled_matmul_op();
[[nodiscard]] Op mma_op();
[[nodiscard]] std::vector<Op> collective_ops();
[[nodiscard]] std::vector<Op> activation_ops();
[[nodiscard]] std::vector<Op> norm_ops();
[[nodiscard]] std::vector<Op> rotary_ops();
[[nodiscard]] std::vector<Op> attention_ops();
[[nodiscard]] Op grouped_matmul_op();
[[nodiscard]] Op experts_op();
[[nodiscard]] Op embedding_op();
[[nodiscard]] Op cross_entropy_op();
[[nodiscard]] Op adamw_op();

[[nodiscard]] const std::vector<Op>& all_ops();
/// With the axes that `settings` give it.
[[nodiscard]] Op find_op(const std::string& name, const OpSettings& settings = {});

/// "a [M, K], b [K, N], optional bias [N]".
[[nodiscard]] std::string describe_inputs(const Op& op);

/// The sizes that each letter of the inputs' shapes stands for.
using Letters = std::map<std::string, Shape>;
/// Reads no tensor. Throws InputError if one is missing, or if the shapes do not fit.
[[nodiscard]] Letters bind_shapes(const Op& op, const TensorSource& source);

/// Reads the tensors that `op` takes. Throws InputError if one is missing or does not fit.
[[nodiscard]] OpCall read_call(const Op& op, const TensorSource& source,
                               const OpSettings& settings);

[[nodiscard]] Mistake left_unchanged(const std::string& op,
                                     std::function<NamedTensors(OpCall)> inputs);
/// The op's own mistakes on this call, and those that any op can make.
[[nodiscard]] Mistakes mistakes_of(const Op& op, const OpCall& call, const NamedTensors& kernel);

/// Runs `op` on `call.ranks` threads. Every NaN in the result is the canonical one.
[[nodiscard]] NamedTensors run_op(const Op& op, const OpCall& call);

/// For `matmul`: which tensor cores give just the kernel's bits.
[[nodiscard]] std::vector<std::string> name_tensor_cores(const OpCall& call,
                                                         const NamedTensors& ours,
                                                         const NamedTensors& kernel);

/// This rank's balanced share of an axis of `x`.
[[nodiscard]] Tensor own_share(const Tensor& x, int axis, const Group& group);

}  // namespace goldshard
