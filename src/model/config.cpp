#include "model/config.hpp"

#include "io/safetensors_header.hpp"
#include "io/text_file.hpp"
#include "model/architecture.hpp"

namespace goldshard {
namespace {

using models::Architecture;
using models::Config;

constexpr std::int64_t max_parameters = std::int64_t{1} << 44;

const Architecture& find_architecture(const Config& config) {
  std::string type = config.string("model_type");
  // The oldest configs name only the class.
  const std::string classes =
      type.empty() && config.has("architectures") ? config.at("architectures").dump() : "";
  if (type == "gpt-sw3" || classes.starts_with("[\"GPT2")) type = "gpt2";
  if (classes.starts_with("[\"Llama")) type = "llama";

  std::string supported;
  for (const Architecture* architecture : models::architectures()) {
    if (architecture->type == type) return *architecture;
    supported += text(supported.empty() ? "\"" : ", \"", architecture->type, '"');
  }
  if (config.has("text_config")) {
    config.reject("model_type",
                  "save its language model, which text_config describes, on its own. The supported "
                  "models are ",
                  supported);
  }
  config.reject("model_type", "the supported models are ", supported);
}

// The part of `json` that describes the language model.
Json& text_part(Json& json, const Config& whole, const Architecture& architecture) {
  if (architecture.text_type.empty()) return json;
  refuse_unsupported(whole);
  const Config own = whole.nested("text_config");
  if (own.has("model_type") && own.string("model_type") != architecture.text_type)
    own.reject("model_type", "it must be \"", architecture.text_type, '"');
  const char* tie = "tie_word_embeddings";
  if (own.flag(tie, true) != whole.flag(tie, true))
    own.reject(tie, "transformers 4 obeys it, but 5 obeys the one outside; make the two equal");
  if (!whole.is_set("text_config")) json["text_config"] = Json::object();
  return json["text_config"];
}

// Lists with an entry for each layer, such as layer_types, are cut too.
void keep_layers(Json& json, const Json& defaults, std::int64_t all, std::int64_t kept) {
  for (const char* key : {"num_hidden_layers", "n_layer"}) {
    if (json.contains(key) || defaults.contains(key)) json[key] = kept;
  }
  for (const auto& entry : json.items()) {
    Json& list = entry.value();
    if (entry.key().find("layer") != std::string::npos && entry.key() != "mlp_only_layers" &&
        list.is_array() && std::ssize(list) == all)
      list.erase(list.begin() + kept, list.end());
  }
}

// Keeps every count of elements or bytes that follows from a config far from overflow.
void refuse_oversized(const graph::Graph& graph, std::string_view source) {
  double count = 0;
  for (const graph::Weight& weight : graph.weights)
    count += static_cast<double>(numel(weight.shape));
  if (count > max_parameters)
    refuse(source, ": describes a model beyond the limit of about ", max_parameters, " parameters");
}

std::string to_save(Json json, const Architecture& architecture) {
  json["model_type"] = architecture.type;
  json["architectures"] = Json::array({architecture.class_name});
  // transformers 5 would round the weights to the dtype that the config names.
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (json.contains(key)) json[key] = "float32";
    if (!architecture.text_type.empty()) json["text_config"].erase(key);
  }
  for (const char* key : {"_name_or_path", "auto_map", "transformers_weights"}) json.erase(key);
  return json.dump(2) + "\n";
}

}  // namespace

ModelConfig parse_config(std::string_view json_text, std::string_view source_name,
                         std::optional<std::int64_t> layers) {
  check_json_limits(json_text, source_name);
  Json json = parse_json(with_tagged_floats(json_text), source_name);
  if (!json.is_object()) refuse(source_name, ": is not a model's config, which is a JSON object");

  ModelConfig model;
  Json defaults = Json::object();
  const Config whole(json, defaults, text(source_name, ": "), model.warnings);
  const Architecture& architecture = find_architecture(whole);
  Json& own = text_part(json, whole, architecture);
  const Config config(own, defaults, text(source_name, &own == &json ? ": " : ": text_config."),
                      model.warnings);
  defaults = Json::parse(architecture.defaults);
  // Unlike a window, gpt-oss's rotary scaling is not switched off by a null.
  if (defaults.contains("rope_parameters") && !config.has("rope_parameters"))
    own.erase("rope_parameters");
  const auto build = [&] {
    model.warnings.clear();
    check_keys(config, architecture, defaults);
    model.graph = std::make_shared<const graph::Graph>(
        graph::build_graph(std::bind_front(architecture.build, config)));
  };
  build();

  const std::int64_t all = model.graph->layers();
  if (layers > all) refuse("--layers ", layers.value_or(0), " is more than the model's ", all);
  if (layers && *layers < all) {
    keep_layers(own, defaults, all, *layers);
    model.is_cut = true;
    build();
  }
  refuse_oversized(*model.graph, source_name);
  if (config.has("layer_types") && std::ssize(config.at("layer_types")) != model.graph->layers())
    config.warn_unloadable("layer_types", "list ", model.graph->layers(), " layers");
  model.initializer_range = config.number("initializer_range", 0.02);
  model.weights_file = whole.string("transformers_weights");
  if (model.graph->can_balance && config.flag("output_router_logits"))
    model.router_loss = config.number("router_aux_loss_coef", 0.001);
  model.embeds_token_types = architecture.embeds_token_types;
  model.cache_window = cache_window(config, defaults);
  model.stored_head = architecture.stored_head;
  model.json = to_save(json, architecture);
  return model;
}

ModelConfig read_config(const std::filesystem::path& path, std::optional<std::int64_t> layers) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path file = fs::is_directory(path, ignored) ? path / "config.json" : path;
  const InputFile input(file);
  if (starts_like_safetensors(input)) {
    refuse(file.string(), ": holds tensors, not a config; pass the folder that holds both");
  }
  return parse_config(read_text(input), file.string(), layers);
}

}  // namespace goldshard
