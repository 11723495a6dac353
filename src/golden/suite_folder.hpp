#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <goldshard/kernels/suite.hpp>

#include "judge/statistics/grants.hpp"

// An op's suite as files, for kernels in any language. docs/kernels.md has the format.
namespace goldshard {

/// Writes the cases that can show something, and returns how many those are.
std::int64_t write_suite(const std::string& op, const std::string& choices,
                         const std::filesystem::path& folder);

struct JudgedSuite : SuiteVerdict {
  /// The names of the cases that failed, the smallest first, and of those that have no file.
  std::vector<std::string> failed = {};
  std::vector<std::string> missing = {};
};

/// Judges the file that `results` has for each case of the suite in `folder`.
[[nodiscard]] JudgedSuite judge_suite(const std::string& op, const std::filesystem::path& folder,
                                      const std::filesystem::path& results, const Allowed& allowed);

}  // namespace goldshard
