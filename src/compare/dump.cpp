#include "compare/dump.hpp"

#include <algorithm>
#include <charconv>
#include <set>

#include <goldshard/tensor/views.hpp>

#include "core/rounding.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

namespace fs = std::filesystem;

constexpr int max_rank = 1 << 20;

std::optional<int> rank_of(const fs::path& file) {
  const std::string stem = file.stem().string();
  if (file.extension() != ".safetensors" || !stem.starts_with("rank")) return std::nullopt;
  int rank = -1;
  const char* end = stem.data() + stem.size();
  if (std::from_chars(stem.data() + 4, end, rank).ptr != end || rank < 0 || rank > max_rank)
    refuse(file.string(), ": a rank's file must be named rank<N>.safetensors");
  return rank;
}

std::map<int, SafetensorsReader> open_files(const fs::path& folder) {
  std::error_code error;
  std::map<int, SafetensorsReader> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::optional<int> rank = rank_of(entry.path());
    if (rank && !files.try_emplace(*rank, entry.path()).second)
      refuse(folder.string(), ": has two files for rank ", *rank);
  }
  if (files.empty()) {
    refuse(folder.string(), ": ", error ? error.message() : "has no rank files",
           "; a dump is a folder of rank0.safetensors, rank1.safetensors and so on");
  }
  return files;
}

// Ranges that are declared for a tensor hold for its gradient and its optimizer state too.
std::optional<AxisRanges> declared_ranges(const SafetensorsReader& file,
                                          const ManifestTensor& tensor) {
  const std::string& name = tensor.name;
  const std::string base = name.ends_with(".grad") ? name.substr(0, name.size() - 5) : name;
  for (const std::string& key : {name, graph::parameter_of(name).value_or(base)}) {
    const auto found = file.metadata().find(key);
    if (found == file.metadata().end()) continue;
    return parse_ranges(found->second, tensor.shape,
                        text(file.path().string(), ": the metadata of ", key));
  }
  return std::nullopt;
}

// An axis that is not declared to be split may be whole, or be split as in the manifest.
AxisRanges ranges_of(const Shape& stored, const Slice& listed,
                     const std::optional<AxisRanges>& declared) {
  AxisRanges ranges;
  for (int axis = 0; axis < std::ssize(listed.global_shape()); ++axis) {
    const std::vector all{Range{0, listed.global_shape()[axis]}};
    if (declared && (*declared)[axis] != all) {
      ranges.push_back((*declared)[axis]);
    } else {
      const bool is_whole = axis < std::ssize(stored) && stored[axis] == all[0].end;
      ranges.push_back(is_whole ? all : listed.ranges(axis));
    }
  }
  return ranges;
}

Shape shape_of(const AxisRanges& ranges) {
  Shape shape;
  for (const std::vector<Range>& axis : ranges) {
    shape.push_back(0);
    for (const Range range : axis) shape.back() += range.size();
  }
  return shape;
}

Range within(Range range, std::int64_t size) {
  return {std::min(range.begin, size), std::min(range.end, size)};
}

Slice without_padding(AxisRanges ranges, const Shape& global) {
  Slice slice(global);
  for (int axis = 0; axis < std::ssize(global); ++axis) {
    for (Range& range : ranges[axis]) range = within(range, global[axis]);
    slice = slice.with(axis, ranges[axis]);
  }
  return slice;
}

// A scalar may have axes of size 1, and a position embedding's one row stands for every sample.
Shape effective_shape(const Piece& piece, Shape stored, const graph::Call* source) {
  if (piece.ranges.empty() && numel(stored) == 1) return {};
  const bool is_shared = source != nullptr && source->is<graph::PositionEmbedding>();
  if (is_shared && stored.size() == 3 && stored[0] == 1) stored[0] = shape_of(piece.ranges)[0];
  return stored;
}

// Routers and experts see an activation as [tokens, N]: all the tokens, or the rank's. Latent
// attention sees its latent as one head, [B, 1, T, N].
Shape unflattened(const Shape& stored, const graph::Call* source, const Slice& listed,
                  const std::optional<AxisRanges>& declared) {
  if (source == nullptr || listed.global_shape().size() != 3) return stored;
  if (stored.size() == 4 && stored[1] == 1) return {stored[0], stored[2], stored[3]};
  if (stored.size() != 2) return stored;
  for (const Shape& seen : {listed.global_shape(), listed.local_shape()}) {
    const Shape shape = shape_of(ranges_of(seen, listed, declared));
    if (stored[0] == shape[0] * shape[1]) return {shape[0], shape[1], stored[1]};
  }
  return stored;
}

std::string misfit_of(const Piece& piece, const Shape& stored, const Slice& listed) {
  const std::string has = text("Rank ", piece.rank, " has shape ", stored);
  if (piece.declared) return text(has, ", but declares ranges of ", shape_of(piece.ranges), ".");
  const Shape local = listed.local_shape();
  const bool reversed = std::equal(stored.rbegin(), stored.rend(), local.begin(), local.end());
  return text(has, ", but the global shape is ", listed.global_shape(),
              listed.is_whole() ? "" : text(" and its slice's is ", local), ". ",
              reversed ? "Is it transposed?"
                       : "A shard of another size, or with padding, must declare its ranges.");
}

}  // namespace

Dump::Dump(const fs::path& folder, const GoldenFolder& golden)
    : golden_(golden), files_(open_files(folder)) {
  std::set<std::string> unknown;
  for (const auto& [rank, file] : files_) {
    for (const std::string& name : file.names()) {
      if (const ManifestTensor* tensor = golden.find(name)) {
        pieces_[name].push_back(place(*tensor, rank));
      } else if (!golden.batch().extras().contains(name)) {
        unknown.insert(name);
      }
    }
  }
  unknown_.assign(unknown.begin(), unknown.end());
}

Piece Dump::place(const ManifestTensor& tensor, int rank) const {
  const SafetensorsReader& file = files_.at(rank);
  if (is_float(tensor.dtype) &&
      (!is_float(file.dtype(tensor.name)) || is_fp8(file.dtype(tensor.name)))) {
    refuse(file.path().string(), ": ", tensor.name, " is stored as ", file.dtype(tensor.name),
           ", but must have a float dtype of 16 bits or more");
  }
  const Slice whole(tensor.shape);
  const Slice listed =
      rank < std::ssize(tensor.slices) ? tensor.slices[rank].value_or(whole) : whole;
  const std::optional<AxisRanges> declared = declared_ranges(file, tensor);
  const graph::Call* source = golden_.model().find(tensor.name);
  const Shape stored = unflattened(file.shape(tensor.name), source, listed, declared);
  Piece piece{.name = tensor.name,
              .rank = rank,
              .declared = declared.has_value(),
              .ranges = ranges_of(stored, listed, declared)};
  if (effective_shape(piece, stored, source) != shape_of(piece.ranges))
    piece.misfit = misfit_of(piece, stored, listed);
  try {
    piece.slice = without_padding(piece.ranges, tensor.shape);
  } catch (const InputError& error) {
    refuse(file.path().string(), ": the metadata of ", tensor.name, ": ", error.what());
  }
  return piece;
}

const std::vector<Piece>& Dump::pieces(const std::string& name) const {
  static const std::vector<Piece> none;
  const auto found = pieces_.find(name);
  return found == pieces_.end() ? none : found->second;
}

Tensor Dump::read(const Piece& piece) const {
  Tensor stored = read_stored(piece);
  Slice real(shape_of(piece.ranges));
  if (stored.ndim() != std::ssize(piece.ranges)) stored = reshape(stored, real.global_shape());
  for (int axis = 0; axis < stored.ndim(); ++axis) {
    std::vector<Range> kept;
    std::int64_t start = 0;
    for (const Range range : piece.ranges[axis]) {
      kept.push_back({start, start + within(range, piece.slice.global_shape()[axis]).size()});
      start += range.size();
    }
    real = real.with(axis, kept);
  }
  return slice(broadcast_to(stored, real.global_shape()), real);
}

Slice Dump::locate(const std::string& name, int rank) const {
  for (const Piece& piece : pieces(name)) {
    if (piece.rank == rank && piece.declared && !piece.slice.is_whole()) return piece.slice;
  }
  const ManifestTensor& tensor = golden_.placement(name);
  Slice whole(tensor.shape);
  if (rank >= std::ssize(tensor.slices)) return whole;
  if (const std::optional<Slice>& listed = tensor.slices[rank]) return *listed;
  // On another stage, a parameter is absent, and an activation is split as on its own stage.
  if (graph::parameter_of(name)) return whole.with(0, Range{});
  const Layout& layout = golden_.manifest().layout;
  for (int stage = 0; stage < layout.pp; ++stage) {
    if (const auto& listed = tensor.slices[layout.peer(rank, Axis::pipeline, stage)])
      return *listed;
  }
  return whole;
}

std::vector<int> Dump::missing_ranks() const {
  std::vector<int> missing;
  const int ranks = std::max(golden_.manifest().layout.ranks(), files_.rbegin()->first + 1);
  for (int rank = 0; rank < ranks; ++rank) {
    if (!files_.contains(rank)) missing.push_back(rank);
  }
  return missing;
}

std::vector<NamedShape> Dump::unknown_shapes() const {
  std::vector<NamedShape> shapes;
  for (const std::string& name : unknown_) {
    for (const auto& [rank, file] : files_) {
      if (file.contains(name)) shapes.push_back({name, file.shape(name)});
    }
  }
  return shapes;
}

std::string Dump::prefix_advice() const {
  // Golden names, also without their first word, which a bare transformer lacks.
  const std::string& table = golden_.model().token_table().name;
  const std::string body = table.substr(0, table.find('.') + 1);
  std::map<std::string_view, std::string_view> endings;
  for (const ManifestTensor& tensor : golden_.manifest().tensors) {
    const std::string_view name = tensor.name;
    endings[name] = name;
    if (name.starts_with(body)) endings.try_emplace(name.substr(body.size()), name);
  }
  for (const std::string_view name : unknown_) {
    for (std::size_t cut = 0; cut != std::string::npos; cut = name.find('.', cut + 1)) {
      const std::string_view ending = name.substr(cut == 0 ? 0 : cut + 1);
      const auto found = endings.find(ending);
      if (found == endings.end()) continue;
      const std::string_view has = name.substr(0, name.size() - ending.size());
      const std::string_view needs = found->second.substr(0, found->second.size() - ending.size());
      return text(excerpt(name), " would match ",
                  has.empty() ? text("with the prefix ", excerpt(needs))
                  : needs.empty()
                      ? text("without the prefix ", excerpt(has))
                      : text("with ", excerpt(needs), " for the prefix ", excerpt(has)));
    }
  }
  return "";
}

}  // namespace goldshard
