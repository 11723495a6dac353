#include "train/option_table.hpp"

#include <algorithm>
#include <cmath>

#include "core/text.hpp"
#include "judge/ops/options.hpp"

namespace goldshard {

void declare_model_options(Flags& flags, Recipe& recipe) {
  flags.number("--seed", recipe.seed, "Seed for random weights, batches and dropout");
  flags.choice("--dtype", recipe.dtype,
               {{"f32", DType::f32}, {"bf16", DType::bf16}, {"f16", DType::f16}},
               "The dtype of weights and activations. Master weights, their gradients and the "
               "optimizer state stay in f32");
}

void declare_layout_options(Flags& flags, Layout& layout) {
  constexpr Bounds<int> rank_counts{1, 1024};  // The world has a limit of its own.
  flags.number("--tp", layout.tp, rank_counts,
               "Tensor-parallel size, at most the number of query heads");
  flags.number("--dp", layout.dp, rank_counts, "Data-parallel size");
  flags.number("--pp", layout.pp, rank_counts, "Number of pipeline stages");
  flags.number("--cp", layout.cp, rank_counts, "Context-parallel size");
  flags.choice("--cp-order", layout.cp_order,
               {{"zigzag", ContextOrder::zigzag}, {"contiguous", ContextOrder::contiguous}},
               "How positions are assigned to context-parallel ranks");
  flags.number("--ep", layout.ep, rank_counts,
               "Expert-parallel size. It must divide dp times cp, and adds no ranks");
  flags.toggle("--sp", layout.sequence_parallel,
               "Use sequence parallelism on the tensor-parallel ranks");
  flags.number("--micro-batches", layout.micro_batches, {1, 4096},
               "Split each data-parallel rank's batch into N micro-batches");
  flags.choice(
      "--zero", layout.zero, {{"0", 0}, {"1", 1}, {"2", 2}, {"3", 3}},
      "ZeRO stage: 1 shards the optimizer state, 2 also the gradients, 3 also the weights");
  flags.choice("--schedule", layout.schedule,
               {{"gpipe", Schedule::gpipe}, {"1f1b", Schedule::one_forward_one_backward}},
               "The pipeline schedule");
  flags.toggle("--recompute", layout.recompute,
               "Recompute each block's activations in backward (activation checkpointing)");
  flags.choice("--reduction", layout.reduction,
               {{"exact", Reduction::exact}, {"rounded", Reduction::rounded}},
               "Sum across ranks exactly, or round each rank's part as real systems do");
}

void declare_training_options(Flags& flags, Recipe& recipe) {
  declare_adamw_rates(flags, recipe.adamw);
  for (Flag& flag : flags.all()) {
    if (flag.name == "--betas") flag.value = std::vector{recipe.adamw.beta1, recipe.adamw.beta2};
  }
  flags.add({"--no-decay", "GLOB,GLOB",
             "Exempt the parameters that match from weight decay. A pattern such as '*bias' must "
             "match a whole name",
             [&recipe](const std::string& list) { recipe.no_decay = split_list(list); }, "",
             recipe.no_decay});
  flags.number("--eps", recipe.adamw.eps, {0}, "AdamW's epsilon");
  flags.number("--clip", recipe.clip, {0},
               "Clip the global gradient norm to X; 0 turns clipping off");
  flags.add({"--dropout", "X", "Dropout probability. The config's rates are ignored",
             [&recipe](const std::string& digits) { recipe.dropout = parse_fraction(digits); }, "0",
             recipe.dropout});
  flags
      .number("--router-loss", recipe.router_loss, {0, 1e6},
              "The weight of the experts' load-balancing loss")
      .default_text = "the config's if it has output_router_logits, else 0";
  flags.add({"--loss-scale", "X",
             "Loss scale, a power of two. A step that overflows is skipped, and halves it",
             [&recipe](const std::string& digits) {
               int exponent = 0;
               recipe.loss_scale = parse_real(digits, {0x1p-100, 0x1p100});
               if (std::frexp(*recipe.loss_scale, &exponent) != 0.5)
                 refuse("needs a power of two, not ", digits);
             },
             "1, or 65536 for f16"});
  if (const auto scale = recipe.first_loss_scale()) flags.all().back().value = *scale;
  std::vector<std::pair<std::string, std::optional<LinearFormat>>> formats;
  formats.reserve(linear_formats.size());
  for (const LinearFormat format : linear_formats) formats.emplace_back(to_string(format), format);
  flags.choice(
      "--linear-format", recipe.linear_format, formats,
      "Quantize the operands of the blocks' linear layers to this format, in forward and backward");
  flags.choice("--scale-rule", recipe.scale_rule,
               {{"ocp", ScaleRule::ocp}, {"nvidia", ScaleRule::nvidia}},
               "How --linear-format chooses a block's scale");
}

namespace {

// A new option joins neither list. Every manifest has these keys, and may lack any other.
const auto required_keys = split_list(
    "dtype,seed,tp,dp,pp,sp,micro_batches,zero,reduction,lr,betas,eps,weight_decay,clip,dropout,"
    "loss_scale");
// Other keys are written after these.
const auto key_order = split_list(
    "dtype,seed,tp,dp,pp,sp,micro_batches,zero,reduction,cp,cp_order,ep,schedule,recompute,lr,"
    "betas,eps,weight_decay,clip,dropout,loss_scale,router_loss,no_decay");

std::vector<Flag> all_options(Recipe& recipe, Layout& layout) {
  Flags flags;
  declare_model_options(flags, recipe);
  declare_layout_options(flags, layout);
  declare_training_options(flags, recipe);
  return flags.all();
}

std::string key_of(const Flag& flag) {
  std::string key = flag.name.substr(2);
  std::replace(key.begin(), key.end(), '-', '_');
  return key;
}

Json json_of(const Flag& flag) {
  return std::visit([](const auto& value) { return Json(value); }, flag.value);
}

nlohmann::ordered_json json_of(std::vector<Flag> flags) {
  const auto place = [](const Flag& flag) {
    return std::find(key_order.begin(), key_order.end(), key_of(flag));
  };
  std::stable_sort(flags.begin(), flags.end(),
                   [&](const Flag& a, const Flag& b) { return place(a) < place(b); });
  nlohmann::ordered_json object;
  for (const Flag& flag : flags) object[key_of(flag)] = json_of(flag);
  return object;
}

// What would follow the flag on a command line.
std::string as_argument(const Json& value) {
  if (value.is_boolean()) return "";
  if (value.is_string()) return value;
  if (value.is_number_float()) return format_number(value.get<double>());
  if (!value.is_array()) return value.dump();
  std::string list;
  for (const Json& item : value) list += (list.empty() ? "" : ",") + as_argument(item);
  return list;
}

}  // namespace

nlohmann::ordered_json options_json(Recipe recipe, Layout layout) {
  recipe.loss_scale = recipe.loss_scale.value_or(1);
  return json_of(all_options(recipe, layout));
}

nlohmann::ordered_json layout_json(Layout layout) {
  Flags flags;
  declare_layout_options(flags, layout);
  return json_of(flags.all());
}

std::pair<Recipe, Layout> read_options(const Json& stored) {
  Recipe recipe;
  Layout layout;
  for (const std::string& key : required_keys) {
    if (!stored.contains(key)) refuse("its options lack ", key);
  }
  for (Flag& flag : all_options(recipe, layout)) {
    flag.name = key_of(flag);  // For `take` to name in an error.
    const Json usual = json_of(flag);
    const Json value = stored.value(flag.name, usual);
    if (!usual.is_null() && std::string_view(value.type_name()) != usual.type_name())
      refuse(flag.name, " needs a JSON ", usual.type_name(), ", not ", json_excerpt(value));
    if (value != usual) flag.take(as_argument(value));
  }
  check_sizes(layout);
  return {recipe, layout};
}

std::map<std::string, std::string> option_settings(Recipe recipe, Layout layout) {
  const Json split = layout_json(layout);
  const Json defaults = options_json({}, {});
  std::map<std::string, std::string> settings;
  for (const Flag& flag : all_options(recipe, layout)) {
    const std::string key = key_of(flag);
    const Json value = json_of(flag);
    if (value.is_null() || (split.contains(key) && key != "reduction")) continue;
    // A default is left out, so that a checkpoint from before the option agrees with it.
    if (value != defaults.at(key) ||
        std::count(required_keys.begin(), required_keys.end(), key) > 0)
      settings[flag.name.substr(2)] = as_argument(value);
  }
  return settings;
}

}  // namespace goldshard
