#include "io/token_tables.hpp"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <optional>

#include "core/text.hpp"
#include "io/json.hpp"

namespace goldshard {
namespace {

constexpr auto npos = std::string_view::npos;

std::string_view trimmed(std::string_view piece, std::string_view unwanted = " \t\r\n") {
  piece.remove_prefix(std::min(piece.find_first_not_of(unwanted), piece.size()));
  return piece.substr(0, piece.find_last_not_of(unwanted) + 1);
}

// Removes and returns what comes before the first of `separators`, and drops that separator.
std::string_view take_until(std::string_view& rest, std::string_view separators) {
  const std::string_view piece = rest.substr(0, rest.find_first_of(separators));
  const std::size_t separator = rest.substr(piece.size()).starts_with("\r\n") ? 2 : 1;
  rest.remove_prefix(std::min(piece.size() + separator, rest.size()));
  return piece;
}

// Takes the values since the last call as one row. `place` names the file and the row.
void end_row(TokenTable& table, const std::string& place) {
  const std::int64_t length = std::ssize(table.values) - numel(table.shape);
  if (length == 0) refuse(place, " holds no token ids");
  if (table.shape[0] > 0 && length != table.shape[1]) {
    refuse(place, " has length ", length, ", but the rows before it have length ", table.shape[1],
           "; ragged rows are not supported, so pad them on the right and give an attention_mask"
           " (in JSON or safetensors), or cut them to one length");
  }
  table.shape = {table.shape[0] + 1, length};
}

void add_value(TokenTable& table, std::int64_t value, const std::string& place) {
  if (std::ssize(table.values) == max_tokens) {
    refuse(place, " passes the limit of ", max_tokens, " tokens in a batch");
  }
  table.values.push_back(value);
}

// Also 5.0 and 5.0e+00, as pandas and numpy.savetxt write them, but not 5.000: that may be 5000.
std::optional<std::int64_t> parse_id(std::string_view field) {
  if (field.size() >= 2 && field.front() == '"' && field.back() == '"') {
    field = trimmed(field.substr(1, field.size() - 2));
  }
  const std::optional<double> number = parse_decimal(field);
  return number && !field.ends_with(".000") ? as_integer(*number) : std::nullopt;
}

// A line has one kind of separator, so that "1,024 2,048" is refused rather than read as four ids.
void add_line(TokenTable& table, std::string_view line, const std::string& place) {
  const std::string_view separators = line.find(';') != npos   ? ";"
                                      : line.find(',') != npos ? ","
                                                               : " \t";
  line = line.substr(0, line.find_last_not_of(" \t,;") + 1);
  for (std::int64_t column = 1; !line.empty(); ++column) {
    line = trimmed(line);
    const std::string_view field = trimmed(take_until(line, separators));
    const std::optional<std::int64_t> id = parse_id(field);
    if (!id) {
      refuse(place, ", field ", column, ": ", excerpt(field), " is not a token id; each line must",
             " hold plain whole numbers, separated by spaces, tabs, commas or semicolons");
    }
    add_value(table, *id, place);
  }
  end_row(table, place);
}

TokenTables parse_lines(std::string_view rest, const std::string& source) {
  TokenTable ids;
  for (std::int64_t number = 1; !rest.empty(); ++number) {
    std::string_view line = take_until(rest, "\r\n");
    line = line.substr(0, line.find("# "));  // With the space, for "#N/A" is no comment.
    if (!trimmed(line, " \t,;").empty()) add_line(ids, line, text(source, ": line ", number));
  }
  return {{"input_ids", std::move(ids)}};
}

void add_json_row(TokenTable& table, const Json& row, const std::string& name) {
  const std::string place = text(name, ", row ", table.shape[0]);
  if (!row.is_array()) refuse(place, " is ", json_excerpt(row), ", not a list of numbers");
  for (const Json& item : row) {
    const bool is_flag = item.is_boolean() && name.ends_with("attention_mask");
    const std::optional<std::int64_t> value = is_flag ? item.get<bool>() : as_integer(item);
    if (!value) refuse(place, " holds ", json_excerpt(item), ", which is not a whole number");
    add_value(table, *value, place);
  }
  end_row(table, place);
}

// `rows` is a list of rows, or a single one.
void add_json_rows(TokenTable& table, const Json& rows, const std::string& name) {
  if (!rows.is_array() || rows.empty() || !rows.front().is_array()) {
    return add_json_row(table, rows, name);
  }
  for (const Json& row : rows) add_json_row(table, row, name);
}

void add_document(TokenTables& tables, const Json& document, const std::string& source) {
  if (document.is_object()) {
    if (!document.contains("input_ids")) refuse(source, ": has an object without \"input_ids\"");
    for (const auto& entry : document.items()) {
      if (!entry.value().is_null() && !entry.value().is_string())
        refuse_unread(entry.key(), source);
    }
    for (const char* name : token_table_names) {
      if (!document.contains(name) || document[name].is_null()) continue;
      add_json_rows(tables[name], document[name], text(source, ": ", name));
    }
  } else if (document.is_array() && !document.empty() && document.front().is_object()) {
    for (const Json& record : document) add_document(tables, record, source);
  } else {
    add_json_rows(tables["input_ids"], document, text(source, ": input_ids"));
  }
}

// pandas writes its columns' numbers first. Ids that merely count up go on in the next row.
void refuse_numbered_header(const TokenTable& ids, const std::string& source) {
  const std::int64_t width = ids.shape[1];
  std::vector<std::int64_t> columns(width);
  std::iota(columns.begin(), columns.end(), 0);
  if (ids.shape[0] < 2 || width < 3 || ids.values[width] == width ||
      !std::equal(columns.begin(), columns.end(), ids.values.begin()))
    return;
  refuse(source,
         ": its first row looks like a header of column numbers; give pandas header=False, ",
         "or if these are ids, separate them with spaces");
}

// In JSON Lines, the brackets of the first line close on it, and more lines follow.
bool is_json_lines(std::string_view contents, const std::string& source) {
  std::string_view rest = trimmed(contents);
  const std::string_view first = take_until(rest, "\r\n");
  return !rest.empty() && check_json_limits(first, source) == 0;
}

TokenTables parse_documents(std::string_view rest, const std::string& source) {
  check_json_limits(rest, source);  // Of all lines together.
  TokenTables tables;
  if (!is_json_lines(rest, source)) {
    add_document(tables, parse_json(rest, source), source);
    return tables;
  }
  for (std::int64_t number = 1; !rest.empty(); ++number) {
    const std::string_view line = take_until(rest, "\r\n");
    if (trimmed(line).empty()) continue;
    const std::string place = text(source, ": line ", number);
    add_document(tables, parse_json(line, place), place);
  }
  return tables;
}

// What Python prints is not read, because it leaves out the middle of a long array.
std::string_view advice_on_printed(std::string_view contents) {
  const bool printed = contents.find("tensor([") != npos || contents.find("array([") != npos;
  return printed ? "; a printed tensor is not read, so save or pass json.dumps(ids.tolist())" : "";
}

}  // namespace

void refuse_unread(const std::string& name, const std::string& source) {
  constexpr std::array parts{"mask",
                             "label",
                             "target",
                             "position",
                             "pos_id",
                             "token_type",
                             "seq_idx",
                             "seq_lens",
                             "seq_lengths",
                             "seqlens",
                             "segment",
                             "document_ids",
                             "doc_ids",
                             "loss_",
                             "embeds",
                             "is_causal",
                             "num_items",
                             "ignore_index",
                             "output_router_logits"};
  // Names with a dot are a model's tensors, as in a golden folder's files.
  if (name == "special_tokens_mask" || name.find('.') != npos ||
      std::count(token_table_names.begin(), token_table_names.end(), name) > 0)
    return;
  std::string lower;
  for (const unsigned char c : name) lower += static_cast<char>(std::tolower(c));
  for (const char* part : parts) {
    if (lower.find(part) == npos) continue;
    refuse(source, ": ", excerpt(name), " is not read, so the run would differ from what it says; ",
           "remove it, and use labels (-100 leaves a token out of the loss), attention_mask, or ",
           "position_ids (which start again with each document)");
  }
}

Shape table_shape(Shape stored, const std::string& place) {
  if (stored.size() == 1) stored.insert(stored.begin(), 1);
  if (stored.size() != 2) refuse(place, " has shape ", stored, ", not [batch, seq]");
  if (stored[0] > max_tokens / std::max<std::int64_t>(stored[1], 1)) {
    refuse(place, " has shape ", stored, ", past the limit of ", max_tokens, " tokens in a batch");
  }
  return stored;
}

TokenTables parse_token_text(std::string_view contents, const std::string& source) {
  const std::string_view start = trimmed(contents);
  const bool is_json = start.starts_with('[') || start.starts_with('{');
  try {
    if (is_json) return parse_documents(contents, source);
    TokenTables tables = parse_lines(contents, source);
    if (start.starts_with("0,1,")) refuse_numbered_header(tables.at("input_ids"), source);
    return tables;
  } catch (const InputError& error) {
    refuse(error.what(), advice_on_printed(contents));
  }
}

std::vector<std::int64_t> parse_token_row(std::string_view typed) {
  std::string row(trimmed(typed));
  while ((row.starts_with('[') && row.ends_with(']')) ||
         (row.starts_with('(') && row.ends_with(')'))) {
    row = std::string(trimmed(std::string_view(row).substr(1, row.size() - 2)));
    std::replace_if(
        row.begin(), row.end(), [](char c) { return c == '\r' || c == '\n'; }, ' ');
  }
  if (row.find_first_of("[]") != npos) {
    refuse("needs one row of ids, not ", excerpt(typed), advice_on_printed(typed));
  }
  TokenTable ids = parse_lines(row, "cannot be read").at("input_ids");
  if (ids.shape[0] > 1 && ids.shape[1] > 1) refuse("needs one row of ids, not ", ids.shape[0]);
  return ids.values;
}

}  // namespace goldshard
