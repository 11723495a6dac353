#include <goldshard/parallel/experts.hpp>

#include <algorithm>
#include <numeric>
#include <utility>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/comm/collectives.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/record.hpp"
#include "core/indexing.hpp"
#include "core/text.hpp"
#include "nn/vocabulary.hpp"
#include "parallel/placement.hpp"
#include "tensor/set_up.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

constexpr const char* experts_layer = "Experts";

// Row i of the result is row `from[i]`.
struct Reordering {
  Tensor from;
  Tensor back;

  // Sorts rows by their `keys`, and keeps the order of equals.
  explicit Reordering(const Numbers& keys) {
    Numbers order(keys.size());
    Numbers inverse(keys.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return keys[a] < keys[b]; });
    for (std::int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
    from = Tensor::from_vector({std::ssize(keys)}, order);
    back = Tensor::from_vector({std::ssize(keys)}, inverse);
  }
};

// Unlike `take` it rounds its gradient, in the dense run too. So plain tensors travel in backward.
Variable reordered(const Variable& x, const Tensor& from, const Tensor& back) {
  return record(OpKind::local, "reordered tokens", take(x.value(), 0, from), {x},
                [=](const Tensor& dy) { return Gradients{Sum::rounded(take(dy, 0, back))}; });
}

// The first `counts[0]` rows of x [n, In] meet the first matrix of `weight` and the first row of
// any `bias`, and so on. The products' terms are added over `group`.
Variable grouped_linear(const Variable& x, const Parameter& weight,
                        const std::optional<Parameter>& bias, WeightLayout layout,
                        const Numbers& counts, const Group& group) {
  require_same_dtype(experts_layer, x.value(), weight.value());
  const Shape shape = weight.value().shape();
  const bool is_in_out = layout == WeightLayout::in_out;
  const std::int64_t rows = x.shape()[0];
  // Of each expert's rows and its matrix as [Out, In], end to end.
  const auto each = [=](const Tensor& w, const Shape& all, auto product) {
    Sum total = Sum::zero(all);
    std::int64_t first = 0;
    std::int64_t placed = 0;
    for (std::int64_t e = 0; e < shape[0]; first += counts[e++]) {
      const Tensor own = reshape(slice(w, 0, {e, e + 1}), {shape[1], shape[2]});
      const Sum part = product(Range{first, first + counts[e]}, is_in_out ? transpose(own) : own);
      total += part.pad(0, placed, all[0]);
      placed += part.shape()[0];
    }
    return total;
  };
  Sum y = each(weight.value(), {rows, shape[is_in_out ? 2 : 1]}, [&](Range own, const Tensor& w) {
            return Sum::matmul(slice(x.value(), 0, own), transpose(w));
          }).partial_over(group);
  std::vector<Variable> inputs{x, weight};
  std::optional<Numbers> owners;  // The expert of each row, for the bias.
  if (bias) {
    require_same_dtype(experts_layer, x.value(), bias->value());
    owners.emplace();
    for (std::int64_t e = 0; e < shape[0]; ++e) owners->insert(owners->end(), counts[e], e);
    y += Sum(take(bias->value(), 0, Tensor::from_vector({rows}, *owners)));
    inputs.push_back(*bias);
  }
  const auto derivative = [=, input = x.value(), again = saved(weight)](const Tensor& dy) {
    const Tensor all = again();
    const Sum dx = each(all, input.shape(), [&](Range own, const Tensor& w) {
      return Sum::matmul(slice(dy, 0, own), w);
    });
    const Sum dw = each(all, {shape[0] * shape[1], shape[2]}, [&](Range own, const Tensor&) {
      return Sum::matmul(transpose(slice(is_in_out ? input : dy, 0, own)),
                         slice(is_in_out ? dy : input, 0, own));
    });
    Gradients gradients{dx, dw.reshape(shape)};
    if (owners) gradients.push_back(Sum(dy).scatter_add(0, *owners, shape[0]));
    return gradients;
  };
  return crossed({group, Held::parts, Held::whole},
                 record(OpKind::local, "grouped linear", y.round(x.dtype(), {.tag = weight.name()}),
                        inputs, derivative));
}

// The gate and up in `both` [n, 2 · width].
std::vector<Variable> halves_of(const Variable& both, bool interleaved) {
  const Shape shape{both.shape()[0], both.shape()[1] / 2};
  if (!interleaved) return split(both, 1, Numbers(2, shape[1]));
  const std::vector<Variable> pairs = split(reshape(both, {shape[0], shape[1], 2}), 2, {1, 1});
  return {reshape(pairs[0], shape), reshape(pairs[1], shape)};
}

// Of y [N, count, hidden] and weights [N, count].
Variable weighted_sum(const Variable& y, const Variable& weights) {
  const Tensor w = unsqueeze(weights.value(), -1);
  return record(OpKind::local, "weighted sum", Sum::product(y.value(), w, {1}).round(y.dtype()),
                {y, weights}, [w, results = y.value()](const Tensor& dy) {
                  const Tensor each = unsqueeze(dy, 1);
                  return Gradients{Sum::product(each, w), Sum::product(each, results, {2})};
                });
}

// Where a parameter has the experts' width: on `axis`, in `runs` that lie end to end, and with
// `each` indices for one feature.
struct Width {
  int axis;
  int runs = 1;
  int each = 1;
};

Width gate_up_width(int axis, const ExpertOptions& options) {
  return options.interleaved ? Width{axis, 1, 2} : Width{axis, 2, 1};
}

int out_axis(const ExpertOptions& options) {
  return options.layout == WeightLayout::in_out ? 2 : 1;
}

Parameter expert_shard(const Parameter& dense, const ParallelGroups& groups, int ndim,
                       const std::optional<Width>& width) {
  const Shape shape = dense.slice().local_shape();
  if (std::ssize(shape) != ndim || !dense.slice().is_whole() ||
      (width && shape[width->axis] % (width->runs * width->each) != 0))
    refuse(experts_layer, ": \"", dense.name(), "\" must be all of ",
           ndim == 3 ? "[E, 2 * width, hidden] or [E, hidden, width]"
                     : "[E, 2 * width] or [E, hidden]",
           ", not ", to_string(dense.slice()));
  Slice part =
      Slice(shape).with(0, balanced_range(shape[0], groups.expert.size(), groups.expert.rank()));
  if (width) {
    const std::int64_t size = shape[width->axis] / width->each;
    std::vector<Range> ranges =
        shard_ranges(size, groups.tensor,
                     {.split = Split::balanced, .fused = Numbers(width->runs, size / width->runs)});
    for (Range& range : ranges) range = {range.begin * width->each, range.end * width->each};
    part = part.with(width->axis, ranges);
  }
  ParameterOptions options = dense.options();
  options.dtype = dense.value().dtype();
  options.slice = part;
  options.split_over = {width ? groups.tensor : Group(), groups.expert};
  return {dense.name(), clone(slice(dense.master(), part)), options};
}

ExpertOptions with_own_biases(ExpertOptions options, const ParallelGroups& groups) {
  if (auto& bias = options.gate_up_bias)
    bias = expert_shard(*bias, groups, 2, gate_up_width(1, options));
  if (auto& bias = options.down_bias) bias = expert_shard(*bias, groups, 2, std::nullopt);
  return options;
}

ExpertOptions gated_by(Experts::Activation activation) {
  return {[act = std::move(activation)](const Variable& gate, const Variable& up) {
    return act(gate) * up;
  }};
}

}  // namespace

Experts::Experts(ParallelGroups groups, Parameter gate_up, Parameter down, ExpertOptions options)
    : groups_(std::move(groups)),
      gate_up_(std::move(gate_up)),
      down_(std::move(down)),
      options_(std::move(options)) {
  if (!options_.gate) options_.gate = gated_by(silu).gate;
  const int out = out_axis(options_);
  const Shape up = gate_up_.slice().local_shape();
  if (up.size() != 3 || up[out] % 2 != 0 ||
      down_.slice().local_shape() != with_size({up[0], up[2], up[1]}, 3 - out, up[out] / 2))
    refuse(experts_layer, ": needs ",
           out == 1 ? "[E, 2 * width, hidden] and [E, hidden, width]"
                    : "[E, hidden, 2 * width] and [E, width, hidden]",
           ", not ", up, " and ", down_.slice().local_shape());
  for (const auto& [bias, size] :
       {std::pair{options_.gate_up_bias, up[out]}, {options_.down_bias, up[3 - out]}}) {
    if (bias && bias->slice().local_shape() != Shape{up[0], size})
      refuse(experts_layer, ": the bias \"", bias->name(), "\" must be ", Shape{up[0], size},
             ", not ", bias->slice().local_shape());
  }
  const Range own = balanced_range(gate_up_.slice().global_shape()[0], groups_.expert.size(),
                                   groups_.expert.rank());
  for (const Parameter& parameter : parameters()) {
    if (parameter != options_.down_bias)
      require_tensor_split(experts_layer, parameter, groups_.tensor);
    require_split(experts_layer, parameter, groups_.expert);
    if (parameter.slice().ranges(0) != std::vector{own})
      refuse(experts_layer, ": this rank must hold the experts ", own, " of \"", parameter.name(),
             "\", not ", to_string(parameter.slice()));
  }
}

Experts::Experts(const Parameter& gate_up, const Parameter& down, const ParallelGroups& groups,
                 const ExpertOptions& options)
    : Experts(groups, expert_shard(gate_up, groups, 3, gate_up_width(out_axis(options), options)),
              expert_shard(down, groups, 3, Width{3 - out_axis(options)}),
              with_own_biases(options, groups)) {}

Experts::Experts(const Parameter& gate_up, const Parameter& down, const ParallelGroups& groups,
                 Activation activation)
    : Experts(gate_up, down, groups, gated_by(std::move(activation))) {}

Experts Experts::from_shards(Parameter gate_up, Parameter down, const ParallelGroups& groups,
                             ExpertOptions options) {
  return {groups, std::move(gate_up), std::move(down), std::move(options)};
}

Experts Experts::from_shards(Parameter gate_up, Parameter down, const ParallelGroups& groups,
                             Activation activation) {
  return {groups, std::move(gate_up), std::move(down), gated_by(std::move(activation))};
}

Parameters Experts::parameters() const {
  Parameters all{gate_up_, down_};
  for (const auto& bias : {options_.gate_up_bias, options_.down_bias}) {
    if (bias) all.push_back(*bias);
  }
  return all;
}

Variable Experts::operator()(const Variable& x, const Tensor& experts,
                             const Variable& weights) const {
  const Shape& all = gate_up_.slice().global_shape();
  const std::int64_t hidden = all[3 - out_axis(options_)];
  const std::int64_t count = experts.ndim() == 0 ? 0 : experts.size(-1);
  if (count == 0 || weights.shape() != experts.shape() ||
      x.shape() != with_size(experts.shape(), -1, hidden))
    refuse(experts_layer, ": needs x [..., ", hidden,
           "], with experts and weights [..., count], not ", describe(x.value()), ", ",
           describe(experts), " and ", describe(weights.value()));
  const Group& peers = groups_.expert;
  const std::int64_t tokens = experts.numel() / count;

  // Every rank learns how many tokens each has for each expert.
  const Numbers ids = checked_experts("Experts: expert", experts, all[0]).to_vector<std::int64_t>();
  require_same_ids("Experts: the chosen experts", experts, groups_.tensor);
  Numbers wanted(all[0]);
  for (const std::int64_t id : ids) ++wanted[id];
  const Numbers table =
      all_gather(Tensor::from_vector({all[0]}, wanted), peers, {"tokens for each expert"})
          .to_vector<std::int64_t>();
  const Range own = gate_up_.slice().ranges(0)[0];
  Numbers leaving;
  Numbers arriving;
  Numbers bound_for;  // The own expert of each token that arrives.
  Numbers counts(own.size());
  for (int rank = 0; rank < peers.size(); ++rank) {
    const Range theirs = balanced_range(all[0], peers.size(), rank);
    leaving.push_back(total_of({wanted.begin() + theirs.begin, wanted.begin() + theirs.end}));
    arriving.push_back(0);
    for (std::int64_t e = 0; e < own.size(); ++e) {
      const std::int64_t some = table[rank * all[0] + own.begin + e];
      bound_for.insert(bound_for.end(), some, e);
      arriving.back() += some;
      counts[e] += some;
    }
  }
  const Reordering by_rank(ids);
  const Reordering by_expert(bound_for);

  const Variable copies =
      take(reshape(x, {tokens, hidden}), 0, by_rank.from / static_cast<double>(count));
  // The other holders of these experts have other tokens, which their optimizer has to know.
  const Variable mine = crossed(
      {groups_.expert_data, Held::parts, Held::parts},
      reordered(all_to_all(copies, peers, {.sizes = leaving}), by_expert.from, by_expert.back));
  const std::vector<Variable> halves =
      halves_of(grouped_linear(copy_to_region(mine, groups_.tensor), gate_up_,
                               options_.gate_up_bias, options_.layout, counts, Group()),
                options_.interleaved);
  const Variable results =
      grouped_linear(options_.gate(halves[0], halves[1]), down_, options_.down_bias,
                     options_.layout, counts, groups_.tensor);
  const Variable home =
      all_to_all(reordered(results, by_expert.back, by_expert.from), peers, {.sizes = arriving});
  const Variable y = reshape(reordered(home, by_rank.back, by_rank.from), {tokens, count, hidden});
  return reshape(weighted_sum(y, reshape(weights, {tokens, count})), x.shape());
}

}  // namespace goldshard
