#include <algorithm>

#include "core/text.hpp"
#include "io/json.hpp"
#include "io/token_tables.hpp"

// A .npy file is a signature, a version, the length of a header, that header, and the elements.
namespace goldshard {
namespace {

// From Python's {'descr': '<i8', 'fortran_order': False, 'shape': (3,), }.
std::string as_json(std::string_view header) {
  constexpr std::string_view python = "'()TF";
  constexpr std::string_view json = "\"[]tf";
  std::string out;
  for (const char c : header) {
    if ((c == ')' || c == '}') && out.ends_with(',')) out.pop_back();
    if (c != ' ') out += python.find(c) == std::string_view::npos ? c : json[python.find(c)];
  }
  return out;
}

// `type` is a byte order, 'i' or 'u', and a width: "<i8".
std::int64_t integer_at(const char* bytes, std::string_view type) {
  const int width = type[2] - '0';
  std::uint64_t bits = 0;
  for (int i = 0; i < width; ++i) {
    bits = bits << 8 | static_cast<std::uint8_t>(bytes[type[0] == '>' ? i : width - 1 - i]);
  }
  const int spare = 64 - 8 * width;
  if (type[1] == 'i') return static_cast<std::int64_t>(bits << spare) >> spare;
  return static_cast<std::int64_t>(std::min<std::uint64_t>(bits, INT64_MAX));
}

}  // namespace

bool starts_like_npy(const InputFile& file) {
  return file.head(6) == "\x93NUMPY";
}

TokenTable read_npy(const InputFile& file) {
  const std::string source = file.path().string();
  const std::string head = file.head(12);
  if (head.size() < 12) refuse(source, ": is a NumPy file that is cut short");
  const std::int64_t start = head[6] == 1 ? 10 : 12;  // Later versions have a longer length.
  const std::int64_t length = integer_at(&head[8], start == 10 ? "<u2" : "<u4");
  if (length > std::min<std::int64_t>(file.size() - start, 1 << 16)) {
    refuse(source, ": is a NumPy file whose header is cut short or damaged");
  }
  Json header = parse_json(as_json(file.read(start, length)), source + ": the NumPy header");
  if (!header.is_object() || !header["fortran_order"].is_boolean()) {
    refuse(source, ": is a NumPy file whose header is damaged");
  }
  const std::string type = header["descr"].is_string() ? header["descr"] : "";
  if (type.size() != 3 || type.find_first_of("<>|=") != 0 || type.find_first_of("iu") != 1 ||
      type.find_first_of("1248") != 2) {
    refuse(source, ": has the dtype ", json_excerpt(header["descr"]),
           "; store the ids as integers, in rows of one length");
  }

  TokenTable table{table_shape(as_counts(header["shape"], source + ": shape"), source + ": it")};
  const std::int64_t rows = table.shape[0];
  const std::int64_t columns = table.shape[1];
  const std::int64_t width = type[2] - '0';
  const std::int64_t present = file.size() - start - length;
  if (present != rows * columns * width) {
    refuse(source, ": has ", present, " bytes of data, but one array of shape ", table.shape,
           " has ", rows * columns * width);
  }
  const std::string data = file.read(start + length, present);
  const bool by_column = header["fortran_order"];
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    const std::int64_t at = by_column ? i % columns * rows + i / columns : i;
    table.values.push_back(integer_at(&data[at * width], type));
  }
  return table;
}

}  // namespace goldshard
