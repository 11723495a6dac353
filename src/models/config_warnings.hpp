#pragma once

#include <string>
#include <vector>

#include "models/config.hpp"
#include "models/config_fields.hpp"

namespace goldshard {

/// Where transformers 5 would not do as we do with a config that we have read as `config`.
[[nodiscard]] std::vector<std::string> config_warnings(const ConfigFields& fields,
                                                       const ModelConfig& config);

}  // namespace goldshard
