#include "optim/random_graph.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <random>

namespace goldshard::test {
namespace {

// How the tensor ranks hold an activation [samples, width].
enum Form : std::uint8_t { whole, columns, rows };

constexpr Sharding uneven{.split = Split::balanced};

// Builds the graph for some samples. Every rank draws the same numbers, so all build the same one.
class Builder {
 public:
  Builder(const RandomGraph& graph, const Group& group, std::map<std::string, Parameter>& weights,
          Range samples)
      : graph_(graph),
        group_(group),
        weights_(weights),
        samples_(samples),
        mine_(shard_ranges(graph.width, group, uneven)[0]),
        random_(graph.seed) {}

  [[nodiscard]] Flaw flaw() const { return flaw_; }

  Variable loss(const Variable& input) {
    // With frozen weights, the graph starts from constants, and only some of it needs gradients.
    pool_[whole] = {graph_.freezes ? constant(input.value()) * weight("frozen first", {width()})
                                   : input * weight("first", {width()})};
    pool_[columns] = {column(pick(whole))};
    pool_[rows] = {scatter(tanh(pick(whole)), 0)};
    const std::vector<Step> all = steps();
    int surplus_copies = 0;
    for (int left = 2 + below(10); left > 0;) {
      const Step& step = all[below(std::ssize(all))];
      if (step.flaw > graph_.worst) continue;
      // Applied to a constant, a surplus copy makes up for a missing one. All that is then wrong is
      // a term that every rank adds to the loss, which docs/numerics.md says no check can see.
      if (graph_.freezes && step.surplus_copies * surplus_copies < 0) continue;
      surplus_copies += step.surplus_copies;
      flaw_ = std::max(flaw_, step.flaw);
      const Variable result = step.make();
      pool_[step.result].push_back(result);
      --left;
    }

    Variable total = weighed(pool_[whole].back(), whole);
    if (graph_.freezes) total = total + weighed(input * weight("first", {width()}), whole);
    for (const Form form : {whole, columns, rows}) {
      if (below(2) == 0) total = total + weighed(pick(form), form);
    }
    if (below(3) == 0) {
      const Variable losses = vocab_parallel_cross_entropy(pick(columns), ids(width()), group_);
      total = total + cast(sum(losses), graph_.dtype);
    }
    // Only the first shard of this weight is ever used.
    const Parameter rare = weight("rare", {width()}, 0);
    if (below(2) == 0 && group_.is_main())
      total = total + sum(slice(rare, 0, {0, 1}) * data("rare", whole));
    (void)weight("idle", {width()}, {}, /*summed=*/true);
    return total;
  }

 private:
  struct Step {
    Form result;
    Flaw flaw;
    std::function<Variable()> make;
    int surplus_copies = 0;
  };

  std::vector<Step> steps() {
    using enum Flaw;
    return {
        {whole, none, [&] { return unary(pick(whole)); }},
        {whole, none, [&] { return binary(whole); }},
        {whole, none, [&] { return softmax(pick(whole)); }},
        {whole, none, [&] { return with(whole, "gain", {width()}, norm); }},
        {whole, none, [&] { return with(whole, "dense", square(), product); }},
        {whole, none, [&] { return take(pick(whole), 1, arange(width()) / 2); }},
        {whole, none, [&] { return row(columns, {}); }},
        {whole, none, [&] { return row(whole, {.input = RowInput::whole}); }},
        {whole, none, [&] { return gather_from_region(unary(pick(columns)), group_, 1); }},
        {whole, none, [&] { return gather_from_region(unary(pick(rows)), group_, 0); }},
        {whole, none, [&] { return look_up(); }},
        {columns, none, [&] { return unary(pick(columns)); }},
        {columns, none, [&] { return binary(columns); }},
        {columns, none, [&] { return column(pick(whole)); }},
        {columns, none, [&] { return column(transpose(transpose(copy(pick(whole))))); }},
        {columns, none, [&] { return slice(copy(pick(whole)), 1, mine_); }},
        {columns, none, [&] { return scatter(unary(pick(whole)), 1); }},
        {columns, none, [&] { return with(columns, "scale", {width()}, times, 0); }},
        {columns, none, [&] { return scaled(columns, scatter(shared("gain", {width()}), 0)); }},
        {columns, none, [&] { return fused(); }},
        {columns, none, [&] { return dropped(part_of(columns)); }},
        {whole, none, [&] { return centred(); }},
        {rows, none, [&] { return binary(rows); }},
        {rows, none, [&] { return row(columns, {.sequence_axis = 0}); }},
        {rows, none, [&] { return with(rows, "summed", {width()}, norm, {}, true); }},
        {rows, none, [&] { return scaled(rows, copy(shared("gain", {width()}))); }},

        {whole, rounding, [&] { return scaled(whole, 1 + shared("gain", {width()})); }},
        {whole, rounding, [&] { return gather_from_region(pick(columns), group_, 1); }},
        {whole, rounding,
         [&] {
           return scaled(whole, gather_from_region(shared("scale", {width()}, 0), group_, 0));
         }},
        {whole, rounding, [&] { return reduce_from_region(partial_product(), group_); }},
        {rows, rounding,
         [&] { return reduce_scatter_to_region(partial_product(), group_, 0, Split::balanced); }},
        {rows, rounding, [&] { return scatter(pick(whole), 0); }},
        {columns, rounding, [&] { return scatter(take(pick(whole), 1, arange(width()) / 2), 1); }},
        {columns, rounding, [&] { return slice(unary(copy(pick(whole))), 1, mine_); }},

        {columns, confusion, [&] { return column(unary(copy(pick(whole)))); }},
        {columns, confusion, [&] { return scatter(copy(unary(pick(whole))), 1); }},
        {whole, confusion, [&] { return residual_of_copy(); }},
        {columns, confusion, [&] { return out_of_order([&](auto& x) { return column(x); }); }},
        {columns, confusion, [&] { return out_of_order([&](auto& x) { return scatter(x, 1); }); }},

        {columns, omission, [&] { return slice(pick(whole), 1, mine_); }, -1},
        {columns, omission, [&] { return with(whole, "column", square(), product, 0); }, -1},
        {whole, omission, [&] { return with(whole, "summed", {width()}, norm, {}, true); }, 1},
        {rows, omission, [&] { return scaled(rows, weight("first", {width()})); }},
        {whole, omission, [&] { return scaled(whole, copy(shared("gain", {width()}))); }, 1},
        {whole, omission, [&] { return scaled(whole, uneven_start()); }},
        {columns, omission, [&] { return dropped({}); }},
    };
  }

  using Layer = Variable (*)(const Variable&, const Variable&);
  static Variable norm(const Variable& x, const Variable& w) { return rms_norm(x, w); }
  static Variable product(const Variable& x, const Variable& w) { return linear(x, w); }
  static Variable times(const Variable& x, const Variable& w) { return x * w; }

  int below(std::int64_t bound) { return static_cast<int>(random_() % bound); }
  [[nodiscard]] std::int64_t width() const { return graph_.width; }
  [[nodiscard]] Shape square() const { return {width(), width()}; }
  Variable pick(Form form) { return pool_[form][below(std::ssize(pool_[form]))]; }
  Variable copy(const Variable& x) { return copy_to_region(x, group_); }
  Variable scatter(const Variable& x, int axis) {
    return scatter_to_region(x, group_, axis, Split::balanced);
  }
  Variable scaled(Form form, const Variable& factor) { return pick(form) * factor; }

  Parameter weight(const std::string& name, const Shape& shape, std::optional<int> axis = {},
                   bool summed = false) {
    if (!weights_.contains(name)) {
      const Parameter dense(name, 0.7 * normal(shape, {graph_.seed, name}),
                            {.dtype = graph_.dtype,
                             .summed_over = {summed ? group_ : Group()},
                             .frozen = graph_.freezes && name.starts_with("frozen")});
      weights_.emplace(
          name, axis ? shard_of(dense, group_, *axis, shard_ranges(shape[*axis], group_, uneven))
                     : dense);
    }
    return weights_.at(name);
  }

  // One of three, so that layers often share a weight.
  Parameter shared(const std::string& name, const Shape& shape, std::optional<int> axis = {},
                   bool summed = false) {
    constexpr std::array prefixes{"one ", "other ", "frozen "};
    return weight(prefixes.at(below(3)) + name, shape, axis, summed);
  }

  Variable with(Form form, const std::string& name, const Shape& shape, Layer layer,
                std::optional<int> axis = {}, bool summed = false) {
    const Variable x = pick(form);
    return layer(x, shared(name, shape, axis, summed));
  }

  Variable unary(const Variable& x) {
    const int kind = below(4);
    return kind == 0 ? tanh(x) : kind == 1 ? silu(x) : kind == 2 ? x * 0.7 : sin(x);
  }

  Variable binary(Form form) {
    const Variable a = pick(form);
    const Variable b = pick(form);
    return below(2) == 0 ? a + b : a * b;
  }

  Variable column(const Variable& x) {
    return ColumnParallelLinear::from_shards(Linear(shared("column", square(), 0)), group_)(x);
  }

  Variable row(Form form, const RowOptions& options) {
    const Linear local(shared("row", square(), 1), weight("bias", {width()}));
    return RowParallelLinear::from_shards(local, group_, options)(pick(form));
  }

  Variable partial_product() { return with(columns, "row", square(), product, 1); }

  // One half of a tensor travels, and the other does not.
  Variable fused() {
    const Variable first = pick(whole);
    const auto halves = split(tanh(concatenate({first, pick(whole)}, 1)), 1, {width(), width()});
    const Variable part = scatter(halves[0], 1);
    return part * column(halves[1]);
  }

  // The factor has parts even if the pool's tensor is a slice of a copy.
  Variable dropped(const std::optional<Slice>& part) {
    return dropout(with(columns, "scale", {width()}, times, 0), {0.3, {graph_.seed}, part});
  }

  Variable centred() {
    const Variable centre = unsqueeze(mean(pick(columns), 1, group_), 1);
    return pick(whole) - centre;
  }

  Parameter uneven_start() {
    const Tensor start = full({width()}, 1 + group_.rank(), graph_.dtype);
    return weights_.try_emplace("apart", "apart", start).first->second;
  }

  Variable look_up() {
    const Embedding table(shared("table", {graph_.batch, width()}, 0));
    return VocabParallelEmbedding::from_shards(table, group_)(ids(graph_.batch));
  }

  Variable residual_of_copy() {
    const Variable x = copy(pick(whole));
    pool_[columns].push_back(column(x));
    const Linear local(shared("row", square(), 1));
    return x + RowParallelLinear::from_shards(local, group_)(pool_[columns].back());
  }

  // Odd ranks make two tensors in the other order. Often the two have the same values.
  Variable out_of_order(const std::function<Variable(const Variable&)>& enter) {
    const std::array inputs{pick(whole), pick(whole)};
    std::array made = inputs;
    for (const int i : {group_.rank() % 2, 1 - group_.rank() % 2}) made.at(i) = tanh(inputs.at(i));
    const Variable first = enter(made[0]);
    return first + 3 * enter(made[1]);
  }

  [[nodiscard]] Tensor ids(std::int64_t bound) const {
    return arange(samples_) - arange(samples_) / bound * bound;
  }

  [[nodiscard]] Slice part_of(Form form) const {
    Slice part = Slice({graph_.batch, width()}).with(0, samples_);
    if (form == columns) part = part.with(1, mine_);
    if (form == rows) part = part.narrow(0, shard_ranges(samples_.size(), group_, uneven)[0]);
    return part;
  }

  [[nodiscard]] Variable data(const std::string& name, Form form) const {
    return constant(cast(normal(part_of(form), {graph_.seed, name}), graph_.dtype));
  }

  Variable weighed(const Variable& x, Form form) {
    return sum(x * data(std::to_string(below(1000)), form));
  }

  const RandomGraph& graph_;
  const Group& group_;
  std::map<std::string, Parameter>& weights_;
  Range samples_;
  Range mine_;
  std::mt19937 random_;
  std::array<std::vector<Variable>, 3> pool_;
  Flaw flaw_ = Flaw::none;
};

}  // namespace

RandomGraph::RandomGraph(std::uint32_t number) : seed(number) {
  std::mt19937 random(~number);
  const auto from = [&](int low, int high) {
    return low + static_cast<int>(random() % (high - low + 1));
  };
  sizes = {.tensor = from(2, 4), .data = from(1, 2)};
  micro_batches = from(1, 2);
  batch = from(1, 6);
  width = from(3, 6);
  dtype = from(0, 2) == 0 ? DType::bf16 : DType::f32;
  zero = from(0, 1) == 0;
  worst = static_cast<Flaw>(from(0, 3));
  freezes = from(0, 2) == 0;
}

Outcome RandomGraph::run(const Group& world) const {
  const bool is_dense = world.size() == 1;
  const ParallelGroups groups = is_dense ? ParallelGroups{} : make_parallel_groups(world, sizes);
  std::map<std::string, Parameter> weights;
  const auto input_of = [&](const Slice& part) { return cast(normal(part, {seed, "x"}), dtype); };
  const Slice all({batch, width});

  // A first pass, without samples, only makes the weights.
  Builder outline(*this, groups.tensor, weights, {});
  (void)outline.loss(constant(input_of(all.with(0, Range{}))));
  Parameters trained;
  for (const auto& [name, weight] : weights) {
    if (freezes || !name.starts_with("frozen")) trained.push_back(weight);
  }
  const Sgd rule{.lr = 1, .weight_decay = 0.25};
  Optimizer optimizer = zero ? Optimizer(Zero1(trained, groups, rule))
                             : Optimizer(DataParallel(trained, groups, rule));

  Outcome outcome{.flaw = outline.flaw()};
  const Range own = balanced_range(batch, groups.data.size(), groups.data.rank());
  const int count = is_dense ? 1 : micro_batches;
  for (int i = 0; i < count; ++i) {
    const Range share = balanced_range(own.size(), count, i);
    const Range samples{own.begin + share.begin, own.begin + share.end};
    const Slice part = all.with(0, samples);
    const Variable input(input_of(part));
    backward(Builder(*this, groups.tensor, weights, samples).loss(input));
    outcome.tensors["input/" + std::to_string(i)] = {input.grad(), part};
  }

  outcome.grad_norm = optimizer.step().grad_norm;
  for (const auto& [name, weight] : weights) {
    if (freezes || !name.starts_with("frozen")) {
      outcome.tensors[name] = {weight.master(), weight.slice()};
    } else if (groups.data.size() == 1) {
      outcome.tensors[name] = {weight.grad(), weight.slice()};
    }
  }
  return outcome;
}

}  // namespace goldshard::test
