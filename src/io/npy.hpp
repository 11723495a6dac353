#pragma once

#include "io/file.hpp"
#include "io/token_tables.hpp"

namespace goldshard {

/// Whether the file begins as those of numpy.save do.
[[nodiscard]] bool starts_like_npy(const InputFile& file);

/// An array of integers, of any width, byte order and order of axes.
[[nodiscard]] TokenTable read_npy(const InputFile& file);

}  // namespace goldshard
