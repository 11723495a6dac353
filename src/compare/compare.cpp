#include "compare/compare.hpp"

#include <algorithm>
#include <set>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "compare/gaps.hpp"
#include "compare/judge.hpp"
#include "compare/memory_estimate.hpp"
#include "compare/replicas.hpp"
#include "compare/to_rounding.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

// Whether the pieces leave no element out. Their edges cut the tensor into a grid of blocks, each
// of which a piece holds wholly or not at all.
bool covers(const std::vector<const Slice*>& slices, int axis = 0) {
  if (slices.empty()) return false;
  const Shape& shape = slices[0]->global_shape();
  if (axis == std::ssize(shape)) return true;
  for (std::int64_t index = 0; index < shape[axis];) {
    std::vector<const Slice*> holders;
    std::int64_t next = shape[axis];
    for (const Slice* slice : slices) {
      for (const Range range : slice->ranges(axis)) {
        if (!range.contains(index)) continue;
        holders.push_back(slice);
        next = std::min(next, range.end);
      }
    }
    if (!covers(holders, axis + 1)) return false;
    index = next;
  }
  return true;
}

void take_stock(const Dump& dump, Comparison& result) {
  for (const ManifestTensor& tensor : result.manifest.tensors) {
    std::vector<const Slice*> slices;
    for (const Piece& piece : dump.pieces(tensor.name)) slices.push_back(&piece.slice);
    const bool has_elements = std::any_of(slices.begin(), slices.end(), [](const Slice* slice) {
      return numel(slice->local_shape()) > 0;
    });
    if (!has_elements) {
      result.missing.push_back(tensor.name);
    } else if (!covers(slices)) {
      result.incomplete.push_back(tensor.name);
    }
  }
  result.missing_ranks = dump.missing_ranks();
  result.unknown = dump.unknown_names();
  if (const std::string advice = dump.prefix_advice(); !advice.empty())
    result.notes.push_back(advice + ".");
}

// The tensors that come with those that --only asks for would otherwise pass in their place.
void require_a_chosen_tensor(const Comparison& result, const std::filesystem::path& dump_folder) {
  const std::vector<std::string>& patterns = result.manifest.selection.only;
  const std::set missing(result.missing.begin(), result.missing.end());
  for (const std::string& pattern : patterns) {
    for (const ManifestTensor& tensor : result.manifest.tensors) {
      if (matches(pattern, tensor.name) && !missing.contains(tensor.name)) return;
    }
  }
  if (patterns.empty()) return;
  refuse(dump_folder.string(), ": has none of the tensors that the golden folder was written for: ",
         listed(patterns, excerpt));
}

// What the step computes and the dump lacks, in each shape that a rank may hold. Scalars are left
// out, since a step count or a learning rate looks like any of them.
std::vector<NamedShape> lacking_results(const Comparison& result) {
  std::set<std::string> lacking(result.missing.begin(), result.missing.end());
  lacking.insert(result.incomplete.begin(), result.incomplete.end());
  std::vector<NamedShape> shapes;
  for (const auto& [name, dtype, shape, slices] : result.manifest.tensors) {
    const bool is_input = !is_float(dtype) || graph::parameter_of(name) == name;
    if (is_input || shape.empty() || !lacking.contains(name)) continue;
    shapes.push_back({name, shape});
    for (const std::optional<Slice>& slice : slices) {
      if (slice && numel(slice->local_shape()) > 1) shapes.push_back({name, slice->local_shape()});
    }
  }
  return shapes;
}

// A state dict has a tied weight under the head's name too. Such a copy hides nothing.
std::vector<NamedShape> unread_tensors(const GoldenFolder& golden, const Dump& dump) {
  constexpr std::string_view head = graph::head_weight;
  const std::string& embedding = golden.model().token_table().name;
  std::vector<NamedShape> unread = dump.unknown_shapes();
  const std::vector<std::string> names =
      replay::execution_order(golden.config(), golden.manifest().recipe);
  const std::set of_the_step(names.begin(), names.end());
  std::erase_if(unread, [&](const NamedShape& tensor) {
    if (of_the_step.contains(tensor.name)) return true;  // --until or --only left it out.
    return golden.model().is_tied && tensor.name.starts_with(head) &&
           !dump.pieces(embedding + tensor.name.substr(head.size())).empty();
  });
  return unread;
}

class BitJudge {
 public:
  BitJudge(const GoldenFolder& golden, const Dump& dump) : golden_(golden), dump_(dump) {
    const Layout& layout = golden.manifest().layout;
    if (layout.reduction == Reduction::exact) return;
    for (int rank = 0; rank < layout.ranks(); ++rank) golden.verify(rank_file_name(rank));
    split_run_.emplace(golden.path(), golden);
  }

  [[nodiscard]] Judgement judge(const std::string& name) const {
    const Tensor wanted = expected(name);
    for (const Piece& piece : dump_.pieces(name)) {
      const Mismatch found = piece.misfit.empty() ? evidence(piece, wanted).mismatch : misplaced;
      if (found.fails()) return {name, piece.rank, found};
    }
    return {name, dump_.pieces(name).at(0).rank, {Mismatch::Test::bits}};
  }

  // For a tensor that is right to within rounding.
  [[nodiscard]] FailedTensor explain(const Judgement& bad) const {
    const Tensor wanted = expected(bad.name);
    std::vector<Evidence> ranks;
    for (const Piece& piece : dump_.pieces(bad.name)) ranks.push_back(evidence(piece, wanted));
    const Suspect suspect{ranks};
    const Evidence& first = suspect.first();
    const auto twin = std::find_if(ranks.begin(), ranks.end(), [&](const Evidence& other) {
      return other.slice == first.slice && bitwise_mismatch(other.actual, first.actual).fails();
    });
    const std::string sentence =
        text("On rank ", first.rank, ", ", first.mismatch.outliers, " of ", first.actual.numel(),
             " elements have other bits, though rounding could account for them.");
    if (twin == ranks.end())
      return {bad, cause::rounding, sentence, example_of(first), heat_map(ranks)};
    return {bad, cause::replicas_differ,
            text(sentence, " Rank ", twin->rank, " does not agree with it."), example_of(first),
            heat_map(ranks)};
  }

 private:
  [[nodiscard]] Evidence evidence(const Piece& piece, const Tensor& wanted) const {
    const std::optional<Tensor> padding = golden_.padding(piece.name, piece.slice);
    const Tensor part = without(padding, slice(wanted, piece.slice));
    const Tensor actual = without(padding, dump_.read(piece));
    return {piece.rank,
            piece.slice,
            actual,
            {part, zeros({}), zeros({})},
            bitwise_mismatch(actual, part)};
  }

  // Only with exact reductions does the split run have the dense run's bits.
  [[nodiscard]] Tensor expected(const std::string& name) const {
    return split_run_ ? observe(*split_run_, name).value().value : golden_.read(name);
  }

  const GoldenFolder& golden_;
  const Dump& dump_;
  std::optional<Dump> split_run_;
};

void judge_bits(const GoldenFolder& golden, const Dump& dump, Comparison& result) {
  const BitJudge bits(golden, dump);
  for (const ManifestTensor& tensor : result.manifest.tensors) {
    if (!dump.pieces(tensor.name).empty()) result.tensors.push_back(bits.judge(tensor.name));
  }
  const auto bad = std::find_if(result.tensors.begin(), result.tensors.end(),
                                [](const Judgement& each) { return each.mismatch.fails(); });
  if (bad == result.tensors.end()) return;
  result.failures = Judge(golden, dump, {}, {.diagnoses = true}).failures();
  if (result.failures.empty() || result.failures[0].judgement.name != bad->name)
    result.failures.insert(result.failures.begin(), bits.explain(*bad));
  result.failures[0].judgement = *bad;
}

std::vector<FailedTensor> first_gap(const Comparison& result) {
  const int rank = result.missing_ranks.empty() ? 0 : result.missing_ranks[0];
  for (const ManifestTensor& tensor : result.manifest.tensors) {
    const auto listed = [&](const std::vector<std::string>& names) {
      return std::find(names.begin(), names.end(), tensor.name) != names.end();
    };
    const bool lacks_rank = !result.missing_ranks.empty();
    if (!lacks_rank && !listed(result.missing) && !listed(result.incomplete)) continue;
    return {
        FailedTensor{{tensor.name, rank, misplaced},
                     cause::missing,
                     text("--require-all asks for everything, and the dump lacks ",
                          lacks_rank ? rank_file_name(rank) : "some or all of this tensor", ".")}};
  }
  return {};
}

// The dumped run may have taken its weights, batch or masks from these. They need not be kept.
void verify_starting_points(const GoldenFolder& golden) {
  std::vector<std::string> files{"model/model.safetensors"};
  for (int rank = 0; rank < golden.manifest().layout.ranks(); ++rank)
    files.push_back(rank_file_name(rank));
  for (const std::string& file : files) {
    if (std::filesystem::exists(golden.path() / file)) golden.verify(file);
  }
}

}  // namespace

Comparison compare(const std::filesystem::path& golden_folder,
                   const std::filesystem::path& dump_folder, const CompareOptions& options) {
  const GoldenFolder golden(golden_folder);
  const Dump dump(dump_folder, golden);
  Comparison result{golden.manifest(), options.exact};
  take_stock(dump, result);
  if (result.missing.size() == result.manifest.tensors.size()) {
    const std::string example = result.unknown.empty()
                                    ? "it has no elements"
                                    : text("it has names such as ", excerpt(result.unknown[0]));
    refuse(dump_folder.string(), ": has nothing to compare with ", golden_folder.string(), ": ",
           result.notes.empty() ? example + "; manifest.json lists the right ones"
                                : dump.prefix_advice());
  }
  require_a_chosen_tensor(result, dump_folder);
  refuse_misnamed(dump_folder.string(), unread_tensors(golden, dump), lacking_results(result),
                  text(" as in manifest.json",
                       result.notes.empty() ? "" : text(" (", dump.prefix_advice(), ")")));
  if (options.on_estimate) options.on_estimate(estimate_comparison(result, golden.config()));
  golden.verify("dense.safetensors");
  golden.verify("optimizer.safetensors");
  if (!result.manifest.omitted.empty()) golden.verify("model/model.safetensors");
  if (options.exact) {
    judge_bits(golden, dump, result);
  } else {
    judge_to_rounding(golden, dump, options, result);
    require_equal_replicas(dump, result);
  }
  if (!result.failures.empty() && !std::filesystem::equivalent(golden_folder, dump_folder))
    verify_starting_points(golden);
  if (result.failures.empty() && options.require_all) result.failures = first_gap(result);
  result.gaps = gaps_of(dump, result, options.partial);
  return result;
}

}  // namespace goldshard
