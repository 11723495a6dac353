#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compare/golden_folder.hpp"
#include "judge/statistics/names.hpp"

namespace goldshard {

/// One rank's part of a dumped tensor.
struct Piece {
  std::string name;
  int rank;
  /// Without padding. Meaningless if there is a `misfit`.
  Slice slice = {};
  /// Why it fits no placement, if it does not.
  std::string misfit = {};
  bool declared = false;
  /// With padding.
  AxisRanges ranges = {};
};

/// A folder of rank<N>.safetensors, with each tensor placed in the golden tensor of its name.
class Dump {
 public:
  /// Reads headers only. Throws InputError if the folder has no rank file.
  Dump(const std::filesystem::path& folder, const GoldenFolder& golden);

  /// In rank order; none if no rank dumped it.
  [[nodiscard]] const std::vector<Piece>& pieces(const std::string& name) const;
  /// In the stored dtype, and in the shape of the piece's slice.
  [[nodiscard]] Tensor read(const Piece& piece) const;

  /// As it is in the file, even if it fits no placement.
  [[nodiscard]] Tensor read_stored(const Piece& piece) const {
    return files_.at(piece.rank).read(piece.name);
  }
  [[nodiscard]] DType dtype(const Piece& piece) const {
    return files_.at(piece.rank).dtype(piece.name);
  }
  /// What `rank` works on of a tensor: as the dump declares it, or else as the manifest says.
  [[nodiscard]] Slice locate(const std::string& name, int rank) const;

  [[nodiscard]] int file_count() const { return static_cast<int>(files_.size()); }
  [[nodiscard]] std::vector<int> missing_ranks() const;
  /// Names that the golden folder does not have, sorted.
  [[nodiscard]] const std::vector<std::string>& unknown_names() const { return unknown_; }
  /// The same, with their shape on each rank.
  [[nodiscard]] std::vector<NamedShape> unknown_shapes() const;
  /// A sentence about a prefix that would make those match, or nothing.
  [[nodiscard]] std::string prefix_advice() const;

 private:
  [[nodiscard]] Piece place(const ManifestTensor& tensor, int rank) const;

  const GoldenFolder& golden_;
  std::map<int, SafetensorsReader> files_;
  std::map<std::string, std::vector<Piece>> pieces_;
  std::vector<std::string> unknown_;
};

}  // namespace goldshard
