#include "io/json.hpp"

#include <cmath>
#include <limits>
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

// Builds the document from the parser's events, which is where limits can be checked on the way.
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
    if (std::ssize(open_) > max_json_depth) {
      refuse(source_, ": is nested deeper than the limit of ", max_json_depth, " levels");
    }
    open_.push_back({std::move(container), {}});
    return true;
  }

  bool close() {
    Json finished = std::move(open_.back().container);
    open_.pop_back();
    return add(std::move(finished));
  }

  bool add(Json value) {
    if (++count_ > max_json_values) {
      refuse(source_, ": has more than the limit of ", max_json_values, " JSON values");
    }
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
  std::int64_t count_ = 0;
};

}  // namespace

Json parse_json(std::string_view json_text, std::string_view source) {
  // The parser would take a NUL for the end, and overlook what follows.
  if (json_text.find('\0') != std::string_view::npos) {
    refuse(source, ": is not valid JSON: it has NUL bytes");
  }
  if (json_text.find_first_not_of(" \t\r\n") == std::string_view::npos)
    refuse(source, ": is empty");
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

std::string json_excerpt(const Json& value) {
  return shortened(value.dump(-1, ' ', /*ensure_ascii=*/true), 80);
}

}  // namespace goldshard
