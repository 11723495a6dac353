#include "io/json.hpp"

#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "core/text.hpp"
#include "io/text_file.hpp"

namespace goldshard {
namespace {

std::string shortened(std::string piece, std::size_t longest) {
  if (piece.size() > longest) piece.replace(longest, std::string::npos, "...");
  for (char& c : piece) c = c >= ' ' && c <= '~' ? c : '?';
  return piece;
}

// Where the string that opens at `at` closes, or the end of the text.
std::size_t closing_quote(std::string_view json_text, std::size_t at) {
  for (++at; at < json_text.size() && json_text[at] != '"'; ++at) {
    if (json_text[at] == '\\') ++at;
  }
  return at;
}

// Builds the document from the parser's events, which is where a repeated key shows.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(std::string_view source) : source_(source) {}

  [[nodiscard]] Json take() { return std::move(open_.front().container.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(std::int64_t value) override { return add(value); }
  bool number_unsigned(std::uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*digits*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }  // JSON text has none.
  bool start_object(std::size_t /*size*/) override { return open(Json::object()); }
  bool start_array(std::size_t /*size*/) override { return open(Json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& name) override {
    open_.back().key = std::move(name);
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string message = error.what();  // "[json.exception.parse_error.101] parse error..."
    refuse(source_, ": is not valid JSON: ", shortened(message.substr(message.find(' ') + 1), 240));
  }

 private:
  struct Unfinished {
    Json container;
    std::string key;
  };

  bool open(Json container) {
    open_.push_back({std::move(container), {}});
    return true;
  }

  bool close() {
    Json finished = std::move(open_.back().container);
    open_.pop_back();
    return add(std::move(finished));
  }

  bool add(Json value) {
    auto& [container, name] = open_.back();
    if (container.is_array()) {
      container.push_back(std::move(value));
    } else if (!container.contains(name)) {
      container[name] = std::move(value);
    } else if (container[name] != value) {
      refuse(source_, ": has the key ", excerpt(name), " twice, with different values");
    }
    return true;
  }

  std::string_view source_;
  std::vector<Unfinished> open_{Unfinished{Json::array(), {}}};  // The first holds the document.
};

}  // namespace

std::int64_t check_json_limits(std::string_view json_text, std::string_view source) {
  std::int64_t depth = 0;
  std::int64_t values = 0;
  bool in_scalar = false;
  for (std::size_t at = 0; at < json_text.size(); ++at) {
    const char c = json_text[at];
    if (c == '[' || c == '{') {
      in_scalar = false;
      ++values;
      if (++depth > max_json_depth) {
        refuse(source, ": is nested deeper than the limit of ", max_json_depth, " levels");
      }
    } else if (c == ',' || c == ']' || c == '}') {
      if (std::exchange(in_scalar, false)) ++values;
      if (c != ',') --depth;
    } else if (c > ' ') {
      in_scalar = true;
      if (c == '"') at = closing_quote(json_text, at);
    }
    if (values > max_json_values) {
      refuse(source, ": has more than the limit of ", max_json_values, " JSON values");
    }
  }
  return depth;
}

std::string with_tagged_floats(std::string_view json_text) {
  std::string out;
  std::size_t copied = 0;
  for (std::size_t at = 0; at < json_text.size() && std::ssize(out) < max_text_bytes; ++at) {
    if (json_text[at] == '"') {
      at = closing_quote(json_text, at);
      continue;
    }
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (at < copied || !json_text.substr(at).starts_with(word)) continue;
      out += text(json_text.substr(copied, at - copied), R"({"__float__": ")", word, "\"}");
      copied = at + word.size();
    }
  }
  return out.append(json_text.substr(copied));
}

Json parse_json(std::string_view json_text, std::string_view source) {
  // The parser would take a NUL for the end, and overlook what follows.
  if (json_text.find('\0') != std::string_view::npos) {
    refuse(source, ": is not valid JSON: it has NUL bytes");
  }
  if (json_text.find_first_not_of(" \t\r\n") == std::string_view::npos)
    refuse(source, ": is empty");
  check_json_limits(json_text, source);
  Builder builder(source);
  Json::sax_parse(json_text, &builder);
  return builder.take();
}

Json read_json(const std::filesystem::path& path) {
  return parse_json(read_text(InputFile(path)), path.string());
}

std::optional<std::int64_t> as_integer(const Json& value) {
  if (value.is_number_float()) {
    const auto number = value.get<double>();
    if (number != std::trunc(number) || std::abs(number) >= 0x1p53) return std::nullopt;
    return static_cast<std::int64_t>(number);
  }
  constexpr std::uint64_t largest = std::numeric_limits<std::int64_t>::max();
  if (!value.is_number()) return std::nullopt;
  if (value.is_number_unsigned() && value.get<std::uint64_t>() > largest) return std::nullopt;
  return value.get<std::int64_t>();
}

std::vector<std::int64_t> as_counts(const Json& list, std::string_view name) {
  if (!list.is_array()) refuse(name, " is ", json_excerpt(list), ", not a list");
  if (std::ssize(list) > max_dimensions) {
    refuse(name, " has ", list.size(), " entries, and the limit is ", max_dimensions);
  }
  std::vector<std::int64_t> counts;
  for (const Json& item : list) {
    counts.push_back(as_integer(item).value_or(-1));
    if (counts.back() < 0) refuse(name, " holds ", json_excerpt(item), ", which is not a count");
  }
  return counts;
}

Json slice_json(const Slice& slice) {
  Json axes = Json::array();
  for (int axis = 0; axis < std::ssize(slice.global_shape()); ++axis) {
    Json& ranges = axes.emplace_back(Json::array());
    for (const Range range : slice.ranges(axis)) ranges.push_back({range.begin, range.end});
  }
  return axes;
}

std::string as_utf8(std::string_view bytes) {
  return Json::parse(Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::string json_excerpt(const Json& value) {
  return shortened(value.dump(-1, ' ', /*ensure_ascii=*/true), 80);
}

}  // namespace goldshard
