#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <goldshard/comm/run_ranks.hpp>

#include "golden/manifest.hpp"
#include "io/safetensors.hpp"

namespace goldshard {

struct GoldenOptions {
  std::filesystem::path folder;
  /// What the manifest calls the model.
  std::string model_name;
  std::int64_t steps = 1;
  RunOptions run = {};
  Selection selection = {};
  /// Hears how many tensors have been made, of how many.
  std::function<void(std::size_t, std::size_t)> on_progress = {};
};

struct GoldenSummary {
  Manifest manifest;
  double loss;
  double grad_norm;
};

/// Whether the layout's run is the dense one, so that it need not be made again.
[[nodiscard]] inline bool is_dense(const Layout& layout) {
  return layout.ranks() == 1 && layout.micro_batches == 1;
}

/// Trains `job` dense and split, and writes the last step's tensors as docs/files.md
/// describes. Returns nothing in a process that does not hold rank 0.
[[nodiscard]] std::optional<GoldenSummary> write_golden(const Job& job, const Layout& layout,
                                                        const SelectedNames& names,
                                                        const GoldenOptions& options);

/// The dtype and shape that a step gives each of these tensors.
[[nodiscard]] TensorTypes traced_types(const Job& job, const Shape& batch,
                                       const std::set<std::string>& names);

/// The disk space that `write_golden` needs while it writes the tensors of these names.
[[nodiscard]] double estimate_disk(const Job& job, const Shape& batch, const Layout& layout,
                                   const std::set<std::string>& names);

}  // namespace goldshard
