#include "train/option_table.hpp"

#include "support/checks.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("every option survives a manifest, and a checkpoint if it decides the bits") {
  const Json given = Json::parse(R"({
    "dtype": "bf16", "seed": 18446744073709551615, "tp": 3, "dp": 4, "pp": 5, "cp": 6, "ep": 2,
    "cp_order": "contiguous", "sp": true, "micro_batches": 7, "zero": 0, "schedule": "1f1b",
    "recompute": true, "reduction": "rounded", "lr": 0.25, "betas": [0.5, 0.75], "eps": 1e-5,
    "weight_decay": 0.3, "no_decay": ["*bias", "*norm*"], "clip": 0, "dropout": 0.1,
    "router_loss": 0.02, "loss_scale": 8, "linear_format": "mxfp4", "scale_rule": "nvidia"})");
  const auto [recipe, layout] = read_options(given);
  CHECK(Json(options_json(recipe, layout)) == given);

  Recipe resumed;
  Layout unsplit;
  Flags flags;
  declare_model_options(flags, resumed);
  declare_layout_options(flags, unsplit);
  declare_training_options(flags, resumed);
  const auto settings = option_settings(recipe, layout);
  for (Flag& flag : flags.all()) {
    if (settings.contains(flag.name.substr(2))) flag.take(settings.at(flag.name.substr(2)));
  }
  CHECK(options_json(resumed, unsplit) == options_json(recipe, {.reduction = layout.reduction}));
}

}  // namespace
}  // namespace goldshard::test
