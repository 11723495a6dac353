#include <goldshard/core/dtype.hpp>

#include <array>
#include <ostream>

#include "core/rounding.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

struct Properties {
  std::string_view name;
  std::int64_t bytes;
};

// In the order of the enum.
constexpr std::array<Properties, 17> dtypes{{{"f32", 4},
                                             {"f16", 2},
                                             {"bf16", 2},
                                             {"f64", 8},
                                             {"bool", 1},
                                             {"i8", 1},
                                             {"u8", 1},
                                             {"i16", 2},
                                             {"u16", 2},
                                             {"i32", 4},
                                             {"u32", 4},
                                             {"i64", 8},
                                             {"u64", 8},
                                             {"f8e4m3", 1},
                                             {"f8e5m2", 1},
                                             {"f8e8m0", 1},
                                             {"f4e2m1x2", 1}}};

const Properties& properties(DType dtype) {
  return dtypes.at(static_cast<std::size_t>(dtype));
}

}  // namespace

std::int64_t size_of(DType dtype) {
  return properties(dtype).bytes;
}

bool is_float(DType dtype) {
  return is_working_float(dtype) || is_fp8(dtype) || dtype == DType::f64;
}

bool is_integer(DType dtype) {
  return !is_float(dtype) && !is_opaque(dtype) && dtype != DType::boolean;
}

std::string to_string(DType dtype) {
  return std::string(properties(dtype).name);
}

std::ostream& operator<<(std::ostream& out, DType dtype) {
  return out << to_string(dtype);
}

DType parse_dtype(std::string_view name) {
  std::string known;
  for (std::size_t i = 0; i < dtypes.size(); ++i) {
    if (dtypes[i].name == name) return static_cast<DType>(i);
    known += text(i == 0 ? "" : ", ", dtypes[i].name);
  }
  refuse("unknown dtype \"", name, "\"; the dtypes are ", known);
}

}  // namespace goldshard
