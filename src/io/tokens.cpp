#include "io/tokens.hpp"

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "io/json.hpp"
#include "io/safetensors.hpp"
#include "io/text_file.hpp"
#include "io/token_tables.hpp"

namespace goldshard {
namespace {

TokenTable read_table(const SafetensorsReader& file, const std::string& name) {
  const std::string place = text(file.path().string(), ": ", name);
  TokenTable table{table_shape(file.shape(name), place)};
  // A float may have rounded an id to another valid one, which nothing later would notice.
  if (name != "attention_mask" && !is_integer(file.dtype(name))) {
    refuse(place, " is ", file.dtype(name), "; store it as integers");
  }
  for (const double value : file.read(name).to_vector()) {
    const std::optional<std::int64_t> whole = as_integer(value);
    if (!whole) refuse(place, " holds ", value, ", which is out of range");
    table.values.push_back(*whole);
  }
  return table;
}

TokenTables read_tables(const std::filesystem::path& path) {
  const InputFile file(path);
  if (starts_like_npy(file)) return {{"input_ids", read_npy(file)}};
  if (!starts_like_safetensors(file)) return parse_token_text(read_text(file), path.string());
  const SafetensorsReader reader(path);
  for (const std::string& name : reader.names()) refuse_unread(name, path.string());
  TokenTables tables;
  for (const std::string name : token_table_names) {
    if (name == "input_ids" || reader.contains(name)) tables[name] = read_table(reader, name);
  }
  return tables;
}

// As in transformers, one row of positions or of token types stands for every row.
void broadcast_rows(TokenTables& tables) {
  for (const char* name : {"position_ids", "token_type_ids"}) {
    if (!tables.contains(name) || !tables.contains("input_ids")) continue;
    TokenTable& table = tables.at(name);
    const Shape& shape = tables.at("input_ids").shape;
    if (table.shape != Shape{1, shape[1]}) continue;
    table.shape = shape;
    table.values.resize(numel(shape));
    for (auto i = shape[1]; i < numel(shape); ++i) table.values[i] = table.values[i - shape[1]];
  }
}

// Why element `i` of the table `name` cannot be used, or nothing.
std::string_view objection(const TokenTables& tables, const std::string& name, std::int64_t i) {
  const std::int64_t value = tables.at(name).values[i];
  if (name == "input_ids" && value < 0) return "token ids cannot be negative";
  if (name.ends_with("labels") && value < 0 && value != ignored_label) {
    return "a label is a token id, or -100 to be ignored";
  }
  if (name == "shift_labels" && value != ignored_label && (i + 1) % tables.at(name).shape[1] == 0) {
    return "the last position of a row predicts nothing, so add that token to input_ids";
  }
  if (name == "attention_mask" && value != 0 && value != 1) return "a mask holds only 0 and 1";
  const auto mask = tables.find("attention_mask");
  if (mask != tables.end() && mask->second.values[i] == 0) return {};
  if (name == "position_ids" && value < 0) return "positions cannot be negative";
  if (name == "token_type_ids" && value != 0) return "token types are not supported";
  return {};
}

void check(const TokenTables& tables, const std::string& source) {
  const auto ids = tables.find("input_ids");
  if (ids == tables.end() || ids->second.values.empty()) refuse(source, ": holds no token ids");
  const Shape& shape = ids->second.shape;
  for (const auto& [name, table] : tables) {
    if (table.shape != shape) {
      refuse(source, ": ", name, " has shape ", table.shape, ", but input_ids has ", shape);
    }
  }
  for (const auto& [name, table] : tables) {
    for (std::int64_t i = 0; i < std::ssize(table.values); ++i) {
      const std::string_view reason = objection(tables, name, i);
      if (reason.empty()) continue;
      refuse(source, ": ", name, coordinates(shape, i), " is ", table.values[i], "; ", reason);
    }
  }
}

}  // namespace

TokenBatch read_tokens(const std::filesystem::path& path) {
  TokenTables tables = read_tables(path);
  broadcast_rows(tables);
  check(tables, path.string());

  const auto tensor_of = [&](const std::string& name) -> std::optional<Tensor> {
    if (!tables.contains(name)) return std::nullopt;
    return Tensor::from_vector(tables.at(name).shape, tables.at(name).values);
  };
  const Tensor ids = tensor_of("input_ids").value();
  TokenBatch batch{ids, ids, tensor_of("attention_mask"), tensor_of("position_ids"),
                   tables.contains("token_type_ids")};
  auto& [input_ids, labels, mask, positions, has_token_types] = batch;
  // As in transformers, shift_labels win, and a label that is given counts even where it is masked.
  if (const auto shifted = tensor_of("shift_labels")) {
    labels = concatenate({full({ids.size(0), 1}, ignored_label, DType::i64),
                          slice(*shifted, 1, {0, ids.size(1) - 1})},
                         1);
  } else {
    labels = tensor_of("labels").value_or(mask ? select(equal(*mask, 0), ignored_label, ids) : ids);
  }
  if (positions && all(equal(*positions, arange(ids.size(1))))) positions.reset();
  // Beside positions, even a mask of ones matters: it says that the rows are not packed.
  if (mask && !positions && all(equal(*mask, 1))) mask.reset();
  return batch;
}

std::map<std::string, Tensor> TokenBatch::extras() const {
  std::map<std::string, Tensor> tensors;
  if (attention_mask) tensors.emplace("attention_mask", *attention_mask);
  if (position_ids) tensors.emplace("position_ids", *position_ids);
  return tensors;
}

}  // namespace goldshard
