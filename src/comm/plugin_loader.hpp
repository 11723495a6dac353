#pragma once

#include <string>

#include <goldshard/comm/backend.hpp>

namespace goldshard {

/// The backend that `RunOptions::backend` names. Throws an InputError that says what is missing.
[[nodiscard]] Connect find_backend(const std::string& name);

}  // namespace goldshard
