#include <goldshard/optim/optimizer.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <set>
#include <utility>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "autodiff/node.hpp"
#include "autodiff/region_check.hpp"
#include "core/meter.hpp"
#include "core/text.hpp"
#include "nn/masters.hpp"
#include "optim/agreement.hpp"
#include "optim/gradient_presence.hpp"
#include "optim/replicas.hpp"
#include "optim/state.hpp"
#include "optim/zero.hpp"
#include "tensor/group_set.hpp"
#include "tensor/reducer.hpp"
#include "tensor/set_up.hpp"

namespace goldshard {
namespace {

Parameters distinct(const Parameters& parameters) {
  Parameters result;
  std::set<std::string> names;
  for (const Parameter& parameter : parameters) {
    if (names.insert(parameter.name()).second) {
      result.push_back(parameter);
    } else if (std::find(result.begin(), result.end(), parameter) == result.end()) {
      refuse("two different parameters are named \"", parameter.name(), "\"");
    }
  }
  return result;
}

// Otherwise the norm would miss some elements of the weight, or count them twice.
void require_groups_of_slice(const Parameter& parameter) {
  const ParameterOptions& options = parameter.options();
  if (options.split_over.empty() && !parameter.slice().is_whole()) {
    refuse('"', parameter.name(), "\" holds only ", to_string(parameter.slice()),
           ", but has no split_over to say who holds the rest");
  }
  if (!options.split_over.empty() && !options.slice)
    refuse('"', parameter.name(), "\" has a split_over, but no slice to say which part this is");
}

// Groups that are filled in by hand may leave out ranks whose terms should add.
void validate_groups(const ParallelGroups& groups) {
  const auto require = [](bool holds, const char* rule) {
    if (!holds) refuse("in ParallelGroups, ", rule, "; make_parallel_groups makes them all");
  };
  require(!overlap(groups.tensor, groups.data) && !overlap(groups.tensor, groups.pipeline) &&
              !overlap(groups.data, groups.pipeline),
          "tensor, data and pipeline must cross like the axes of a mesh");
  require(lies_within(groups.context, groups.data) && lies_within(groups.samples, groups.data),
          "data must hold the ranks of context and samples");
  require(lies_within(groups.ends, groups.pipeline), "pipeline must hold the ranks of ends");
  require(groups.expert.size() == 1 ||
              (lies_within(groups.expert, groups.data) &&
               lies_within(groups.expert_data, groups.data) &&
               !overlap(groups.expert, groups.expert_data) &&
               groups.expert.size() * groups.expert_data.size() == groups.data.size()),
          "expert and expert_data must be the two axes of data");
}

// Of the groups that the graph has used for this gradient.
void require_known_groups(const Node& parameter, const ParallelGroups& groups) {
  for (const LocalTerms& local : parameter.local_terms) {
    if (!is_declared(parameter, local.group)) refuse_undeclared(parameter, local);
  }
  if (!parameter.stages || lies_within(*parameter.stages, groups.pipeline)) return;
  refuse(parameter.name, " is in one stage of group \"", Reducer::of(*parameter.stages).name(),
         "\", so the gradient norm would miss the others; give the optimizer "
         "ParallelGroups{.pipeline = group}");
}

void validate_loss_scale(double scale) {
  int exponent = 0;
  if (std::frexp(scale, &exponent) != 0.5 || std::abs(exponent) > 126) {
    refuse("the loss scale must be a power of two that f32 can hold, not ", scale);
  }
}

bool decays(const Parameter& parameter, const OptimizerOptions& options) {
  return std::count(options.no_decay.begin(), options.no_decay.end(), parameter.name()) == 0;
}

// What must be the same on all data-parallel ranks, a line each.
std::string describe_set_up(const Parameters& parameters, const ParallelGroups& groups,
                            const OptimizerOptions& options) {
  std::string lines = text(
      "root ", options.root, "\nowners ", Shape(options.owners.begin(), options.owners.end()),
      "\npartition by ", options.partition == Partition::rows ? "rows" : "parameters",
      "\nmissing gradients as ",
      options.missing_gradient == MissingGradient::zero ? "zeros" : "errors", "\nmax_grad_norm ",
      options.max_grad_norm, "\nloss scale ", options.loss_scale.value_or(0));
  for (const Parameter& parameter : parameters) {
    lines += text("\n\"", parameter.name(), "\" as ", Masters::node(parameter).value.dtype(),
                  is_expert(parameter, groups) ? to_string(parameter.slice().global_shape())
                                               : to_string(parameter.slice()),
                  decays(parameter, options) ? "" : " without decay",
                  parameter.options().frozen ? ", frozen" : "");
  }
  return lines;
}

// No terms, but the same groups, in which the other data-parallel ranks expect this one to add.
Sum emptied(const Sum& sum) {
  const std::int64_t size = numel(sum.shape());
  return sum.reshape({size}).slice(0, {0, 0}).pad(0, 0, size).reshape(sum.shape());
}

}  // namespace

class Optimizer::Engine {
 public:
  enum class Kind { plain, data_parallel, zero1, zero2, zero3 };

  Engine(Kind kind, const Parameters& parameters, const ParallelGroups& groups,
         const UpdateRule& rule, const OptimizerOptions& options)
      : groups_(groups), rule_(rule), options_(options), kind_(kind), who_(name_of(kind)) {
    agree(who_, groups_.data, [&] {
      parameters_ = distinct(parameters);
      const std::string rule_lines = rule_.check();
      return text(rule_lines, "\n", set_up());
    });
    for (const std::unique_ptr<Share>& share : shares_) {
      const Parameter& parameter = share->parameter();
      const int root = options_.root / (is_expert(parameter, groups_) ? groups_.expert.size() : 1);
      if (!Masters::keeps_rows(parameter))
        parameter.assign(
            broadcast(parameter.master(), share->data(), {.root = root, .tag = parameter.name()}));
      if (kind_ == Kind::zero3) share_out(parameter, share->data());
      if (!parameter.options().frozen)
        states_of(*share)[parameter.name()] = share->first_state(rule_);
    }
    state_.loss_scale = options_.loss_scale.value_or(1);
    for (const std::unique_ptr<Share>& share : shares_) {
      Node& node = Masters::node(share->parameter());
      ++node.optimizers;
      if (groups_.data.size() > 1) node.data = groups_.data;
      if (share->data().size() > 1)
        node.crossings.push_back({share->data(), Held::whole, Held::copies});
    }
  }

  ~Engine() {
    for (const std::unique_ptr<Share>& share : shares_) {
      Node& node = Masters::node(share->parameter());
      if (--node.optimizers == 0) node.data.reset();
      const auto ours = std::find_if(node.crossings.rbegin(), node.crossings.rend(),
                                     [&](const Crossing& crossing) {
                                       return crossing.group.members() == share->data().members();
                                     });
      if (ours != node.crossings.rend()) node.crossings.erase(ours.base() - 1);
    }
  }

  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  StepReport step(const StepOptions& how) {
    const std::optional<std::int64_t> local_weight = how.local_weight;
    agree(who_, groups_.data, [&] {
      const std::string rule_lines = rule_.check();
      for (const Parameter& parameter : parameters_)
        require_known_groups(Masters::node(parameter), groups_);
      bool has_travelled = false;
      for (const std::unique_ptr<Share>& share : shares_) has_travelled |= share->has_travelled();
      if (has_travelled && local_weight == 0)
        refuse(
            "this rank's weight is 0, but its terms have already gone to their owners; give its "
            "loss a gradient of 0 and pass no weight");
      return text(rule_lines, "\na step ", local_weight ? "with" : "without", " a weight",
                  how.update ? "" : " and no update",
                  describe_replicas(parameters_, groups_, groups_.data));
    });
    if (groups_.expert.size() > 1)
      agree(who_, groups_.expert_data,
            [&] { return describe_replicas(parameters_, groups_, groups_.expert_data); });
    const auto [present, total_weight] =
        find_gradients(who_, parameters_, groups_, local_weight, options_.missing_gradient);
    StepReport report{.global_weight = local_weight ? total_weight : 0};

    std::vector<Gradient> gradients;
    for (std::size_t i = 0; i < shares_.size(); ++i) {
      Share& share = *shares_[i];
      if (present[i])
        gradients.push_back({&share, reduce(share, local_weight, report.global_weight)});
      share.clear_grad();
    }
    for (const auto& [share, value] : gradients) {
      if (!share->is_foreign())
        report.gradients[share->parameter().name()] = {value, share->slice()};
    }
    for (const GroupRef& group : split_groups_)
      require_equal_replicas(who_, parameters_, report.gradients, group);

    const Tensor norm = global_norm(gradients);
    report.grad_norm = norm.item();
    report.skipped = options_.loss_scale && !std::isfinite(report.grad_norm);
    if (report.skipped) {
      state_.loss_scale = std::max(state_.loss_scale / 2, 0x1p-126);
    } else if (how.update) {
      apply(gradients, options_.max_grad_norm == 0
                           ? 1
                           : minimum(options_.max_grad_norm / (norm + 1e-6), 1).item());
    }
    return report;
  }

  void set_learning_rate(double lr) { rule_.lr = lr; }

  [[nodiscard]] const OptimizerState& state() const { return state_; }

  void load_state(const OptimizerState& given) {
    agree(who_, groups_.data, [&] {
      validate_loss_scale(given.loss_scale);
      if (given.loss_scale != 1 && !options_.loss_scale) {
        refuse("the state has a loss scale of ", given.loss_scale,
               ", but this optimizer has none; give it OptimizerOptions::loss_scale, or set the "
               "state's to 1");
      }
      require_same_outline(given, state_);
      return text("loss scale ", given.loss_scale);
    });
    state_ = given;
    if (kind_ < Kind::zero1) return;
    std::vector<GroupRef> groups{groups_.data};
    for (const GroupRef& group : split_groups_) insert(groups, group);
    auto steps = gather_steps(state_, groups);
    for (auto& [name, state] : foreign_) state.step = steps[fingerprint(name)];
  }

  void load_states(const std::vector<OptimizerState>& saved) {
    OptimizerState mine;
    agree(who_, groups_.data, [&] {
      mine = resharded(saved, state_);
      return std::string();
    });
    load_state(mine);
  }

 private:
  struct Gradient {
    const Share* share;
    Tensor value;
  };

  static const char* name_of(Kind kind) {
    constexpr std::array names{"Optimizer", "DataParallel", "Zero1", "Zero2", "Zero3"};
    return names.at(static_cast<std::size_t>(kind));
  }

  std::map<std::string, ParameterState>& states_of(const Share& share) {
    return share.is_foreign() ? foreign_ : state_.parameters;
  }

  std::string set_up() {
    validate_groups(groups_);
    insert(split_groups_, groups_.tensor);
    for (const Parameter& parameter : parameters_) {
      Masters::node(parameter).claim();
      require_groups_of_slice(parameter);
      if (Masters::keeps_rows(parameter) && kind_ != Kind::zero3)
        refuse('"', parameter.name(), "\" has been shared out, and needs Zero3");
      for (const GroupRef& group : parameter.options().split_over) {
        if (!contains({groups_.expert}, group)) insert(split_groups_, group);
      }
      if (kind_ != Kind::plain || groups_.data.size() == 1 || lies_on(parameter, groups_.data) ||
          parameter.options().frozen)
        continue;
      refuse("there are ", groups_.data.size(),
             " data-parallel ranks; use DataParallel or Zero1, or declare \"", parameter.name(),
             "\" split_over or summed_over their group");
    }
    for (const std::string& name : options_.no_decay) {
      const auto has_name = [&](const Parameter& parameter) { return parameter.name() == name; };
      if (std::none_of(parameters_.begin(), parameters_.end(), has_name))
        refuse("no_decay names \"", name, "\", which is none of the parameters");
    }
    validate_loss_scale(options_.loss_scale.value_or(1));
    if (!(options_.max_grad_norm >= 0))
      refuse("max_grad_norm must be at least 0, not ", options_.max_grad_norm);
    if (options_.root < 0 || options_.root >= groups_.data.size())
      refuse("the root is rank ", options_.root, ", but the group has ", groups_.data.size(),
             " ranks");
    if (kind_ == Kind::plain && options_.root != 0)
      refuse("only DataParallel and ZeRO have a root");
    if (kind_ >= Kind::zero1) {
      shares_ = zero_shares(parameters_, groups_, options_,
                            static_cast<int>(kind_) - static_cast<int>(Kind::data_parallel));
    } else {
      if (!options_.owners.empty()) refuse("only Zero1 and Zero2 have owners");
      for (const Parameter& parameter : parameters_)
        shares_.push_back(std::make_unique<Share>(
            parameter, kind_ == Kind::plain ? Group() : replicas_of(parameter, groups_)));
    }
    return describe_set_up(kind_ == Kind::plain ? Parameters{} : parameters_, groups_, options_);
  }

  [[nodiscard]] Tensor reduce(const Share& share, std::optional<std::int64_t> local_weight,
                              std::int64_t total_weight) const {
    const Parameter& parameter = share.parameter();
    const Metered metered(MemoryUse::gradients);
    const Sum terms = parameter.grad_terms().value_or(Sum::zero(parameter.slice().local_shape()));
    check_input_gradient(Masters::node(parameter), parameter.held().value,
                         terms.partial_over(share.data()), share.dtype());
    Tensor gradient =
        share.reduce(counts_here(parameter, groups_, local_weight) ? terms : emptied(terms));
    if (state_.loss_scale != 1) gradient = gradient / state_.loss_scale;
    return total_weight > 0 ? gradient / static_cast<double>(total_weight) : gradient;
  }

  [[nodiscard]] Tensor global_norm(const std::vector<Gradient>& gradients) const {
    // Stages hold different parameters, so the groups are named first, in one order for all.
    Sum squares = Sum::zero({}).partial_over(groups_.tensor);
    if (kind_ >= Kind::zero1 || groups_.expert.size() > 1)
      squares = squares.partial_over(groups_.data);
    for (const GroupRef& group : split_groups_) squares = squares.partial_over(group);
    DType dtype = DType::f32;
    for (const auto& [share, value] : gradients) {
      squares += share->squares(value, groups_);
      if (value.dtype() == DType::f64) dtype = DType::f64;
    }
    return squares.partial_over(groups_.pipeline)
        .round(dtype, {.square_root = true, .tag = "gradient norm"});
  }

  void apply(const std::vector<Gradient>& gradients, double clip) {
    for (const auto& [share, value] : gradients) {
      const Parameter& parameter = share->parameter();
      UpdateRule rule = rule_;
      if (!decays(parameter, options_)) rule.weight_decay = 0;
      share->update(rule, value, clip, states_of(*share).at(parameter.name()));
    }
  }

  ParallelGroups groups_;
  UpdateRule rule_;
  OptimizerOptions options_;
  Kind kind_;
  const char* who_;

  Parameters parameters_;
  std::vector<std::unique_ptr<Share>> shares_;  // One for each of them.
  std::vector<GroupRef> split_groups_;          // In which the norm counts a replica once.
  OptimizerState state_;
  // Of parameters that other ranks own. The rule runs here too, and needs their step counts.
  std::map<std::string, ParameterState> foreign_;
};

Optimizer::Optimizer(std::unique_ptr<Engine> engine) : engine_(std::move(engine)) {}

Optimizer::Optimizer(const Parameters& parameters, const ParallelGroups& groups,
                     const UpdateRule& rule, const OptimizerOptions& options)
    : Optimizer(std::make_unique<Engine>(Engine::Kind::plain, parameters, groups, rule, options)) {}
Optimizer::Optimizer(const Parameters& parameters, const UpdateRule& rule,
                     const OptimizerOptions& options)
    : Optimizer(parameters, ParallelGroups{}, rule, options) {}

DataParallel::DataParallel(const Parameters& parameters, const ParallelGroups& groups,
                           const UpdateRule& rule, const OptimizerOptions& options)
    : Optimizer(std::make_unique<Engine>(Engine::Kind::data_parallel, parameters, groups, rule,
                                         options)) {}
DataParallel::DataParallel(const Parameters& parameters, const Group& data, const UpdateRule& rule,
                           const OptimizerOptions& options)
    : DataParallel(parameters, ParallelGroups{.data = data}, rule, options) {}

Zero1::Zero1(const Parameters& parameters, const ParallelGroups& groups, const UpdateRule& rule,
             const OptimizerOptions& options)
    : Optimizer(std::make_unique<Engine>(Engine::Kind::zero1, parameters, groups, rule, options)) {}
Zero1::Zero1(const Parameters& parameters, const Group& data, const UpdateRule& rule,
             const OptimizerOptions& options)
    : Zero1(parameters, ParallelGroups{.data = data}, rule, options) {}

Zero2::Zero2(const Parameters& parameters, const ParallelGroups& groups, const UpdateRule& rule,
             const OptimizerOptions& options)
    : Optimizer(std::make_unique<Engine>(Engine::Kind::zero2, parameters, groups, rule, options)) {}
Zero2::Zero2(const Parameters& parameters, const Group& data, const UpdateRule& rule,
             const OptimizerOptions& options)
    : Zero2(parameters, ParallelGroups{.data = data}, rule, options) {}

Zero3::Zero3(const Parameters& parameters, const ParallelGroups& groups, const UpdateRule& rule,
             const OptimizerOptions& options)
    : Optimizer(std::make_unique<Engine>(Engine::Kind::zero3, parameters, groups, rule, options)) {}
Zero3::Zero3(const Parameters& parameters, const Group& data, const UpdateRule& rule,
             const OptimizerOptions& options)
    : Zero3(parameters, ParallelGroups{.data = data}, rule, options) {}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

StepReport Optimizer::step(const StepOptions& options) {
  return engine_->step(options);
}
void Optimizer::set_learning_rate(double lr) {
  engine_->set_learning_rate(lr);
}
double Optimizer::loss_scale() const {
  return engine_->state().loss_scale;
}
OptimizerState Optimizer::state() const {
  return engine_->state();
}
void Optimizer::load_state(const OptimizerState& state) {
  engine_->load_state(state);
}
void Optimizer::load_states(const std::vector<OptimizerState>& saved) {
  engine_->load_states(saved);
}

}  // namespace goldshard
