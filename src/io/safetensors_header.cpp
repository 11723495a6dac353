#include "io/safetensors_header.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <tuple>
#include <utility>
#include <vector>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "io/json.hpp"
#include "io/text_file.hpp"

namespace goldshard {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::int64_t length_bytes = 8;

constexpr std::array<StoredType, 22> stored_types{{
    {"F32", 32, DType::f32},
    {"F16", 16, DType::f16},
    {"BF16", 16, DType::bf16},
    {"F64", 64, DType::f64},
    {"BOOL", 8, DType::boolean},
    {"I8", 8, DType::i8},
    {"U8", 8, DType::u8},
    {"I16", 16, DType::i16},
    {"U16", 16, DType::u16},
    {"I32", 32, DType::i32},
    {"U32", 32, DType::u32},
    {"I64", 64, DType::i64},
    {"U64", 64, DType::u64},
    {"C64", 64, {}},
    {"F4", 4, DType::f4e2m1x2},
    {"F6_E2M3", 6, {}},
    {"F6_E3M2", 6, {}},
    {"F8_E5M2", 8, DType::f8e5m2},
    {"F8_E4M3", 8, DType::f8e4m3},
    {"F8_E8M0", 8, DType::f8e8m0},
    {"F8_E4M3FNUZ", 8, {}},
    {"F8_E5M2FNUZ", 8, {}},
}};

// The functions from here to `read_header` leave it to their callers to say where a fault lies.

const Json& field(const Json& entry, const char* key) {
  if (!entry.contains(key)) refuse("it has no \"", key, "\"");
  return entry[key];
}

StoredType parse_type(const Json& name) {
  for (const StoredType& type : stored_types) {
    if (name.is_string() && name.get_ref<const std::string&>() == type.name) return type;
  }
  refuse("dtype ", json_excerpt(name), " is unknown");
}

StoredTensor parse_tensor(const Json& entry) {
  const StoredType type = parse_type(field(entry, "dtype"));
  const Shape shape = as_counts(field(entry, "shape"), "shape");
  const std::vector<std::int64_t> offsets = as_counts(field(entry, "data_offsets"), "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    refuse("data_offsets ", offsets, " is not a begin and an end");
  }
  const Range bytes{offsets[0], offsets[1]};
  // Eight elements at a time, since a count of bits could overflow.
  const std::int64_t count = numel(shape);
  const std::int64_t last_bits = count % 8 * type.bits;
  if (last_bits % 8 != 0 || bytes.size() != count / 8 * type.bits + last_bits / 8) {
    refuse(type.name, shape, " does not fit the ", bytes.size(), " bytes that data_offsets gives");
  }
  if (type.dtype != DType::f4e2m1x2) return {type, shape, bytes};
  // The file counts values, and we count pairs, as PyTorch does.
  if (shape.back() % 2 != 0) return {{"F4 in rows of odd length", type.bits, {}}, shape, bytes};
  return {type, with_size(shape, -1, shape.back() / 2), bytes};
}

Metadata parse_metadata(const Json& entry) {
  if (!entry.is_object() && !entry.is_null()) refuse("it is not an object");
  Metadata metadata;
  for (const auto& item : entry.items()) {
    if (!item.value().is_string()) refuse("the value of ", excerpt(item.key()), " is not a string");
    metadata.emplace(item.key(), item.value().get<std::string>());
  }
  return metadata;
}

std::int64_t header_length(const InputFile& file) {
  const std::string source = file.path().string();
  if (file.size() == 0) refuse(source, ": is empty");
  if (file.size() <= length_bytes) refuse(source, ": is cut short after ", file.size(), " bytes");
  std::uint64_t length = 0;
  file.read(0, &length, length_bytes);
  const bool opens_json = file.read(length_bytes, 1).find_first_of("{ \t\r\n") == 0;
  if (!starts_like_safetensors(file) || !opens_json) {
    refuse_known_impostor(file);
    if (!opens_json)
      refuse(source, ": is not a safetensors file; it begins ", excerpt(file.head(16)));
  }
  if (length > max_header_bytes) {
    refuse(source, ": is not a safetensors file, or is damaged: it declares a header of ", length,
           " bytes, and the limit is ", max_header_bytes);
  }
  if (std::cmp_greater(length, file.size() - length_bytes)) {
    refuse(source, ": is cut short: it has ", file.size(), " bytes, but its header alone needs ",
           length + length_bytes, "; download or copy it again");
  }
  return static_cast<std::int64_t>(length);
}

void check_tiling(const SafetensorsHeader& header, const InputFile& file) {
  std::vector<std::tuple<std::int64_t, std::int64_t, std::string_view>> places;
  for (const auto& [name, tensor] : header.tensors) {
    places.emplace_back(tensor.bytes.begin, tensor.bytes.end, name);
  }
  std::sort(places.begin(), places.end());

  const std::string source = file.path().string();
  std::int64_t filled = 0;
  for (const auto& [begin, end, name] : places) {
    if (begin != filled) {
      refuse(source, ": is damaged: tensor ", excerpt(name), " starts at byte ", begin,
             " of the data, ", begin < filled ? "overlapping" : "leaving a gap after",
             " what ends at byte ", filled);
    }
    filled = end;
  }
  const std::int64_t present = file.size() - header.data_start;
  if (present < filled) {
    refuse(source, ": is cut short: it has ", present, " bytes of data, but its tensors need ",
           filled, "; download or copy it again");
  }
  if (present > filled) {
    refuse(source, ": is damaged: ", present - filled, " bytes follow its last tensor");
  }
}

}  // namespace

StoredType stored_type(DType dtype) {
  return *std::find_if(stored_types.begin(), stored_types.end(),
                       [&](const StoredType& type) { return type.dtype == dtype; });
}

bool starts_like_safetensors(const InputFile& file) {
  return file.size() >= length_bytes && file.read(4, 4) == std::string(4, '\0');
}

SafetensorsHeader read_header(const InputFile& file) {
  const std::int64_t length = header_length(file);
  const std::string source = text(file.path().string(), ": the header");
  const Json entries = parse_json(file.read(length_bytes, length), source);
  if (!entries.is_object()) refuse(source, " is not a JSON object");

  SafetensorsHeader header{.data_start = length_bytes + length};
  for (const auto& entry : entries.items()) {
    try {
      if (entry.key() == "__metadata__") {
        header.metadata = parse_metadata(entry.value());
      } else {
        header.tensors.emplace(entry.key(), parse_tensor(entry.value()));
      }
    } catch (const InputError& error) {
      refuse(source, " is damaged at ", excerpt(entry.key()), ": ", error.what());
    }
  }
  check_tiling(header, file);
  return header;
}

std::string encode_header(const SafetensorsHeader& header) {
  Json entries{{"__metadata__", header.metadata}};
  for (const auto& [name, tensor] : header.tensors) {
    Shape shape = tensor.shape;
    if (tensor.type.dtype == DType::f4e2m1x2) {
      if (shape.empty()) refuse("tensor ", excerpt(name), ": a pair of 4-bit codes needs an axis");
      shape.back() *= 2;
    }
    entries[name] = {{"dtype", tensor.type.name},
                     {"shape", shape},
                     {"data_offsets", {tensor.bytes.begin, tensor.bytes.end}}};
  }
  // Metadata may hold a path, and paths need not be UTF-8.
  std::string json = entries.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  json.resize((json.size() + 7) / 8 * 8, ' ');
  const auto length = std::bit_cast<std::array<char, length_bytes>>(std::uint64_t{json.size()});
  return std::string(length.begin(), length.end()) + json;
}

}  // namespace goldshard
