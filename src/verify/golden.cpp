#include "verify/golden.hpp"

#include <list>
#include <map>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/core/threads.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "io/safetensors.hpp"
#include "io/staged_folder.hpp"
#include "train/trainer.hpp"
#include "verify/file_digest.hpp"
#include "verify/replay/step.hpp"
#include "weights/model_folder.hpp"

namespace goldshard {
namespace {

namespace fs = std::filesystem;

// Trains up to the last step, and traces that one. A skipped step would give no update to compare
// with, so after an overflow the last step is repeated with the smaller loss scale.
StepResult trace_last_step(Trainer& trainer, std::int64_t steps, Trace& trace,
                           const std::function<void()>& before = {}) {
  for (std::int64_t step = 0; step + 1 < steps; ++step) trainer.step(step);
  if (before) before();
  while (true) {
    trace.clear();
    const StepResult result = trainer.step(steps - 1, &trace);
    if (!result.skipped) return result;
    if (trainer.optimizer().loss_scale() < 1)
      throw Error("the gradients overflow at every loss scale; try --dtype bf16");
  }
}

void write_moments(const fs::path& path, const Trainer& trainer) {
  SafetensorsWriter file(path);
  for (const Traced& record : trainer.state()) {
    if (record.name.find(".exp_avg") != std::string::npos) file.add(record.name, record.value);
  }
  file.commit();
}

// Any dump that had diverged too would agree with a folder of NaNs.
void require_finite(const std::map<std::string, Tensor>& tensors,
                    const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (!is_float(tensors.at(name).dtype()) || all(is_finite(tensors.at(name)))) continue;
    throw Error(text(name, " has infinite or NaN values, so the step cannot serve as a reference; ",
                     "check the weights, --lr and --eps"));
  }
}

// The first format in which a reader finds all that decides the step.
int format_of(const Recipe& recipe, const TokenBatch& batch) {
  return recipe.no_decay.empty() && !batch.position_ids && !model_input(batch).keys ? 1 : 2;
}

// Writes what does not depend on the layout, and returns a manifest without slices.
GoldenSummary write_dense(const Job& job, const GoldenOptions& options, const fs::path& folder) {
  Trainer trainer(job, Layout{}, Group());
  Trace trace;
  const StepResult result = trace_last_step(trainer, options.steps, trace, [&] {
    if (options.steps > 1) write_moments(folder / "optimizer.safetensors", trainer);
  });
  std::map<std::string, Tensor> tensors;
  for (const Traced& record : trace) tensors.emplace(record.name, record.value);
  const std::vector<std::string> names = replay::execution_order(job.model.config, job.recipe);
  require_finite(tensors, names);
  if (names.size() != tensors.size())
    throw Error("the model traces tensors that its replay does not know");
  const TokenBatch batch = job.batches(options.steps - 1);
  tensors.merge(batch.extras());
  write_safetensors(folder / "dense.safetensors", tensors);
  write_model_folder(folder / "model",
                     {job.model.config, [&](const std::string& name, const Slice& part) {
                        return slice(tensors.at(name), part);
                      }});

  Manifest manifest{.model = options.model_name, .recipe = job.recipe, .steps = options.steps};
  manifest.recipe.loss_scale = trainer.optimizer().loss_scale();
  manifest.optimizer_step = trainer.optimizer().state().parameters.begin()->second.step;
  for (const std::string& name : names)
    manifest.tensors.push_back({name, tensors.at(name).dtype(), tensors.at(name).shape()});
  manifest.format = format_of(job.recipe, batch);
  return {manifest, result.loss, result.grad_norm};
}

// The split run's records, and what each rank's file holds of them. That is more than the rank
// keeps: micro-batches are joined, ZeRO's split is undone, and a borrowed kv head is included.
class RankRecords {
 public:
  RankRecords(const graph::Graph& model, const Layout& layout) : model_(model), layout_(layout) {}

  void add(const Traced& record, const Origin& origin) {
    first_slices_.try_emplace({record.name, origin.rank}, record.slice);
    if (!origin.is_replica) shards_[record.name].push_back({record.value, record.slice});
  }

  [[nodiscard]] Tensor take_global(const std::string& name) {
    return assemble(shards_.extract(name).mapped());
  }

  [[nodiscard]] std::optional<Slice> file_slice(const std::string& name, int rank) const {
    const std::optional<std::string> parameter = replay::parameter_of(name);
    const auto found = first_slices_.find({parameter.value_or(name), rank});
    if (found == first_slices_.end()) return std::nullopt;
    Slice slice = found->second;
    if (!parameter && !slice.global_shape().empty()) {
      slice = slice.with(0, layout_.share(rank, Axis::data, slice.global_shape()[0]));
    }
    const auto with_borrowed = [&](const graph::Features& features, int axis) {
      return features.is_split ? slice.with(axis, features.used(layout_, rank)) : slice;
    };
    if (parameter) {
      const graph::Weight& weight = model_.weight(*parameter);
      return with_borrowed(weight.features, weight.axis);
    }
    const graph::Call* call = model_.find(name);
    return call == nullptr ? slice : with_borrowed(call->features, call->features.axis());
  }

 private:
  const graph::Graph& model_;
  Layout layout_;
  std::map<std::pair<std::string, int>, Slice> first_slices_;
  std::map<std::string, std::vector<Shard>> shards_;
};

void write_ranks(RankRecords& records, const TokenBatch& batch, Manifest& manifest,
                 const fs::path& folder) {
  std::list<SafetensorsWriter> files;
  for (int rank = 0; rank < manifest.layout.ranks(); ++rank) {
    SafetensorsWriter& file = files.emplace_back(folder / rank_file_name(rank));
    for (const auto& [name, rows] : batch.extras())
      file.add(name, slice(rows, 0, manifest.layout.share(rank, Axis::data, rows.size(0))));
  }
  for (ManifestTensor& tensor : manifest.tensors) {
    const Tensor global = records.take_global(tensor.name);
    int rank = 0;
    for (SafetensorsWriter& file : files) {
      const auto& part = tensor.slices.emplace_back(records.file_slice(tensor.name, rank++));
      if (part) file.add(tensor.name, slice(global, *part));
    }
  }
  for (SafetensorsWriter& file : files) file.commit();
}

void record_digests(Manifest& manifest, const fs::path& folder) {
  for (const fs::path& file : fs::recursive_directory_iterator(folder)) {
    if (file.extension() == ".json" || file.extension() == ".safetensors")
      manifest.digests[file.lexically_relative(folder).string()] = file_digest(file);
  }
}

}  // namespace

std::optional<GoldenSummary> write_golden(const Job& job, const Layout& layout,
                                          const GoldenOptions& options) {
  validate(layout, job.model.config);
  const int all_threads = op_threads();
  const auto run_rank = [&](const Group& world) -> std::optional<GoldenSummary> {
    std::optional<StagedFolder> folder;
    std::optional<GoldenSummary> summary;
    if (world.is_main()) {
      const ScopedOpThreads threads(all_threads);
      folder.emplace(options.folder, "golden folder");
      summary = write_dense(job, options, folder->path());
    }
    barrier(world);  // So that the two runs are not in memory at once.

    RankRecords records(*job.model.config.graph, layout);
    {
      Trainer trainer(job, layout, world);
      Trace trace;
      trace_last_step(trainer, options.steps, trace);
      collect(trace, world,
              [&](const Traced& record, const Origin& origin) { records.add(record, origin); });
    }
    if (!folder || !summary) return std::nullopt;
    summary->manifest.layout = layout;
    write_ranks(records, job.batches(options.steps - 1), summary->manifest, folder->path());
    record_digests(summary->manifest, folder->path());
    write_manifest(*folder / "manifest.json", summary->manifest);
    folder->commit();
    return summary;
  };
  return run_ranks(layout.ranks(), run_rank, options.run)[0];
}

}  // namespace goldshard
