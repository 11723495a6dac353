#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "compare/heat_map.hpp"
#include "golden/manifest.hpp"
#include "judge/statistics/grants.hpp"

namespace goldshard {

struct CompareOptions {
  /// Asks for the golden bits, and not for agreement to within rounding.
  bool exact = false;
  double tolerance_scale = 1;
  /// Fails if a tensor, a part of one or a rank is missing.
  bool require_all = false;
  /// The dump lacks ranks, or some parameters' tensors, on purpose.
  bool partial = false;
  Allowed allowed = {};
  /// Called with the number of tensors that are done, and of all.
  std::function<void(std::size_t, std::size_t)> on_progress = {};
  /// Called with the expected peak memory in bytes, before any tensor is read. It may throw.
  std::function<void(double)> on_estimate = {};
};

/// The verdict on one dumped tensor: on its first rank that fails, or else on its worst.
struct Judgement {
  std::string name;
  int rank = 0;
  Mismatch mismatch = {};
  /// The tolerance rests on noise that was simulated across layers which were not dumped.
  bool weak = false;
};

struct FailedTensor {
  Judgement judgement;
  /// Both are empty if it follows from another.
  std::string cause = {};
  std::string explanation = {};
  /// "element [1, 2] is 0.5, not 0.25", if there is such an element.
  std::string example = {};
  std::optional<HeatMap> map = {};
  /// What tells it from other faults with its cause.
  std::string claim = {};
  /// The name of that other tensor, which has a cause.
  std::string follows = {};
};

struct Comparison {
  Manifest manifest;
  bool exact = false;
  /// These three are in execution order. An incomplete tensor has elements that no rank dumped.
  std::vector<Judgement> tensors = {};
  std::vector<std::string> missing = {};
  std::vector<std::string> incomplete = {};
  std::vector<int> missing_ranks = {};
  /// In the dump, but not in the golden folder.
  std::vector<std::string> unknown = {};
  std::vector<std::string> notes = {};
  /// In execution order. The first has a cause.
  std::vector<FailedTensor> failures = {};
  /// A sentence for each thing that was not shown, with what to do.
  std::vector<std::string> gaps = {};

  [[nodiscard]] Status status() const { return status_of(!failures.empty(), !gaps.empty()); }
};

/// Judges a dump as docs/golden-values.md describes. Throws InputError if a folder cannot be used,
/// if they have no tensor in common, or if results seem to be in the dump under other names.
[[nodiscard]] Comparison compare(const std::filesystem::path& golden_folder,
                                 const std::filesystem::path& dump_folder,
                                 const CompareOptions& options = {});

}  // namespace goldshard
