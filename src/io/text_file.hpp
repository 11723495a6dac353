#pragma once

#include <cstdint>
#include <string>

#include "io/file.hpp"

namespace goldshard {

inline constexpr std::int64_t max_text_bytes = std::int64_t{64} << 20;

/// The file as UTF-8, without a byte-order mark. UTF-16, which Windows tools write, is converted.
/// Throws InputError if the file is too large or is not text.
[[nodiscard]] std::string read_text(const InputFile& file);

/// If the file begins as something that people pass by mistake does, such as a Git LFS pointer or a
/// PyTorch pickle, throws an InputError that says what it is and what to do.
void refuse_known_impostor(const InputFile& file);

}  // namespace goldshard
