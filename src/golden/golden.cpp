#include "golden/golden.hpp"

#include <algorithm>
#include <list>
#include <map>
#include <set>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/core/threads.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "golden/file_digest.hpp"
#include "io/safetensors.hpp"
#include "io/staged_folder.hpp"
#include "model/weights/model_folder.hpp"
#include "model/weights/weight_files.hpp"
#include "nn/masters.hpp"
#include "tensor/strided.hpp"
#include "train/digest.hpp"
#include "train/trainer.hpp"

namespace goldshard {
namespace {

namespace fs = std::filesystem;

// What one run has to make, and what it has to keep of that.
struct Plan {
  const GoldenOptions& options;
  const SelectedNames& names;
  std::size_t runs;
  std::size_t done = 0;

  void count() {
    const std::size_t all = runs * names.made.size();
    if (options.on_progress) options.on_progress(std::min(++done, all), all);
  }
};

void train_until_last_step(Trainer& trainer, std::int64_t steps) {
  for (std::int64_t step = 0; step + 1 < steps; ++step) trainer.step(step);
}

// A skipped step would give no update to compare with, so after an overflow the last step is
// repeated with the smaller loss scale. `begin` starts each attempt.
StepResult last_step(Trainer& trainer, const GoldenOptions& options,
                     const std::function<Tracer()>& begin) {
  while (true) {
    const StepResult result = trainer.step(options.steps - 1, begin(), options.selection.until);
    if (result.grad_norm == 0)
      throw Error("the step cannot serve as a reference: " + why_nothing_was_learnt({result}));
    if (!result.skipped) return result;
    if (trainer.optimizer().loss_scale() < 1)
      throw Error("the gradients overflow at every loss scale; try --dtype bf16");
  }
}

void write_moments(const fs::path& path, const Trainer& trainer) {
  std::map<std::string, Tensor> moments;
  for (const Traced& record : trainer.state()) {
    if (record.name.find(".exp_avg") != std::string::npos) moments[record.name] = record.value;
  }
  write_safetensors(path, moments);
}

// A tensor file, whose digest is taken on the way.
class DigestedFile {
 public:
  // It begins with those rows of the batch's extras.
  DigestedFile(const fs::path& path, TensorTypes types, const TokenBatch& batch, Range rows)
      : name_(path.filename().string()) {
    for (const auto& [name, x] : batch.extras())
      types[name] = {x.dtype(), with_size(x.shape(), 0, rows.size())};
    file_.emplace(path, Metadata(), types);
    for (const auto& [name, x] : batch.extras()) add(name, slice(x, 0, rows));
  }

  void add(const std::string& name, const Tensor& value) {
    const Tensor in_order = contiguous(value);
    file_.value().add(name, in_order);
    digest_.add(name, in_order);
  }

  void commit(Manifest& manifest) {
    file_.value().commit();
    manifest.digests[name_] = digest_.hex();
  }

 private:
  std::string name_;
  std::optional<SafetensorsWriter> file_;
  Digest digest_;
};

// Writes tensors as they appear, and remembers what they were like.
class DenseFile {
 public:
  DenseFile(const fs::path& path, const Job& job, const TokenBatch& batch, const Plan& plan)
      : file_(path, traced_types(job, batch.input_ids.shape(), plan.names.kept), batch,
              {0, batch.input_ids.size(0)}),
        plan_(plan) {}

  void add(const std::string& name, const Tensor& value) {
    entries_[name] = {name, value.dtype(), value.shape()};
    if (is_float(value.dtype()) && !all(is_finite(value))) not_finite_.insert(name);
    if (plan_.names.kept.contains(name)) file_.add(name, value);
  }

  // Any dump that had diverged too would agree with a folder of NaNs.
  void commit(Manifest& manifest) {
    for (const std::string& name : plan_.names.made) {
      if (not_finite_.contains(name)) {
        throw Error(text(name,
                         " has infinite or NaN values, so the step cannot serve as a reference; ",
                         "check the weights, --lr and --eps"));
      }
      (plan_.names.kept.contains(name) ? manifest.tensors : manifest.omitted)
          .push_back(entries_.at(name));
    }
    if (entries_.size() != plan_.names.made.size())
      throw Error("the model traces tensors that its replay does not know");
    file_.commit(manifest);
  }

 private:
  DigestedFile file_;
  const Plan& plan_;
  std::map<std::string, ManifestTensor> entries_;
  std::set<std::string> not_finite_;
};

// Writes what does not depend on the layout, and returns a manifest without slices.
GoldenSummary write_dense(const Job& job, Plan& plan, const fs::path& folder) {
  const GoldenOptions& options = plan.options;
  Manifest manifest{.model = options.model_name,
                    .recipe = job.recipe,
                    .steps = options.steps,
                    .selection = options.selection};
  std::optional<DenseFile> file;
  StepResult result{};
  {
    Trainer trainer(job, Layout{}, Group());
    train_until_last_step(trainer, options.steps);
    if (options.steps > 1) write_moments(folder / "optimizer.safetensors", trainer);
    std::map<std::string, Parameter> parameters;
    for (const Parameter& parameter : trainer.parameters())
      parameters.emplace(parameter.name(), parameter);
    write_model_folder(folder / "model",
                       {job.model.config, [&](const std::string& name, const Slice& part) {
                          return slice(parameters.at(name).master(), part);
                        }});
    for (const auto& [name, parameter] : parameters) {
      if (options.selection.until != Phase::update) detail::Masters::forget(parameter);
    }
    manifest.optimizer_step = trainer.optimizer().state().parameters.begin()->second.step + 1;
    result = last_step(trainer, options, [&]() -> Tracer {
      file.emplace(folder / "dense.safetensors", job, job.batches(options.steps - 1), plan);
      return [&](const Traced& record) {
        if (parameters.contains(record.name)) return;
        file->add(record.name, record.value);
        plan.count();
      };
    });
    manifest.recipe.loss_scale = trainer.optimizer().loss_scale();
  }
  const WeightFiles weights(folder / "model", job.model.config);
  for (const graph::Weight& weight : job.model.config.graph->weights) {
    file.value().add(weight.name, weights.read(weight.name, Slice(weight.shape)));
    plan.count();
  }
  file.value().commit(manifest);
  return {manifest, result.loss, result.grad_norm};
}

// The one rank's file is the dense one, so it is stored once where the file system allows.
void write_only_rank(Manifest& manifest, const fs::path& folder) {
  for (auto* list : {&manifest.tensors, &manifest.omitted}) {
    for (ManifestTensor& tensor : *list) tensor.slices = {Slice(tensor.shape)};
  }
  std::error_code refused;
  fs::create_hard_link(folder / "dense.safetensors", folder / rank_file_name(0), refused);
  if (refused) fs::copy_file(folder / "dense.safetensors", folder / rank_file_name(0));
  manifest.digests[rank_file_name(0)] = manifest.digests.at("dense.safetensors");
}

// The split run's records, and what each rank's file holds of them. That is more than the rank
// keeps: micro-batches are joined, ZeRO's split is undone, and a borrowed kv head is included.
class RankRecords {
 public:
  RankRecords(const graph::Graph& model, const Layout& layout, const std::set<std::string>& kept)
      : model_(model), layout_(layout), kept_(kept) {}

  void add(const Traced& record, const Origin& origin) {
    first_slices_.try_emplace({record.name, origin.rank}, record.slice);
    if (!origin.is_replica && kept_.contains(record.name))
      shards_[record.name].push_back({record.value, record.slice});
  }

  [[nodiscard]] Tensor take_global(const std::string& name) {
    return assemble(shards_.extract(name).mapped());
  }

  [[nodiscard]] std::optional<Slice> file_slice(const std::string& name, int rank) const {
    const std::optional<std::string> parameter = graph::parameter_of(name);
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
      slice = weight.held(layout_, rank);
      return with_borrowed(weight.features, weight.axis);
    }
    const graph::Call* call = model_.find(name);
    return call == nullptr ? slice : with_borrowed(call->features, call->features.axis());
  }

 private:
  const graph::Graph& model_;
  Layout layout_;
  const std::set<std::string>& kept_;
  std::map<std::pair<std::string, int>, Slice> first_slices_;
  std::map<std::string, std::vector<Shard>> shards_;
};

void write_ranks(RankRecords& records, const TokenBatch& batch, Manifest& manifest,
                 const fs::path& folder) {
  std::list<DigestedFile> files;
  for (int rank = 0; rank < manifest.layout.ranks(); ++rank) {
    TensorTypes types;
    for (ManifestTensor& tensor : manifest.tensors) {
      const auto& part = tensor.slices.emplace_back(records.file_slice(tensor.name, rank));
      if (part) types[tensor.name] = {tensor.dtype, part->local_shape()};
    }
    for (ManifestTensor& tensor : manifest.omitted)
      tensor.slices.push_back(records.file_slice(tensor.name, rank));
    files.emplace_back(folder / rank_file_name(rank), types, batch,
                       manifest.layout.share(rank, Axis::data, batch.input_ids.size(0)));
  }
  for (const ManifestTensor& tensor : manifest.tensors) {
    const Tensor global = records.take_global(tensor.name);
    int rank = 0;
    for (DigestedFile& file : files) {
      if (const auto& part = tensor.slices[rank++]) file.add(tensor.name, slice(global, *part));
    }
  }
  for (DigestedFile& file : files) file.commit(manifest);
}

// On rank 0, the records of all ranks.
RankRecords run_split(const Job& job, const Layout& layout, Plan& plan, const Group& world) {
  Trainer trainer(job, layout, world);
  train_until_last_step(trainer, plan.options.steps);
  Trace trace;
  last_step(trainer, plan.options, [&]() -> Tracer {
    trace.clear();
    return [&](Traced record) {
      // Of what is left out, only the place matters.
      if (!plan.names.kept.contains(record.name))
        record.value = zeros(record.value.shape(), DType::boolean);
      trace.push_back(std::move(record));
      if (world.is_main()) plan.count();
    };
  });
  RankRecords records(*job.model.config.graph, layout, plan.names.kept);
  collect(trace, world,
          [&](const Traced& record, const Origin& origin) { records.add(record, origin); });
  return records;
}

void record_other_digests(Manifest& manifest, const fs::path& folder) {
  for (const fs::path& file : fs::recursive_directory_iterator(folder)) {
    const std::string name = file.lexically_relative(folder).string();
    const bool holds_values = file.extension() == ".json" || file.extension() == ".safetensors";
    if (holds_values && !manifest.digests.contains(name))
      manifest.digests[name] = file_digest(file);
  }
}

}  // namespace

std::optional<GoldenSummary> write_golden(const Job& job, const Layout& layout,
                                          const SelectedNames& names,
                                          const GoldenOptions& options) {
  validate(layout, job.model.config);
  const int all_threads = op_threads();
  Plan plan{options, names, is_dense(layout) ? 1U : 2U};
  const auto run_rank = [&](const Group& world) -> std::optional<GoldenSummary> {
    std::optional<StagedFolder> folder;
    std::optional<GoldenSummary> summary;
    if (world.is_main()) {
      const ScopedOpThreads threads(all_threads);
      folder.emplace(options.folder, "golden folder");
      summary = write_dense(job, plan, folder->path());
    }
    barrier(world);  // So that the two runs are not in memory at once.

    std::optional<RankRecords> records;
    if (!is_dense(layout)) records.emplace(run_split(job, layout, plan, world));
    if (!folder || !summary) return std::nullopt;
    summary->manifest.layout = layout;
    const TokenBatch batch = job.batches(options.steps - 1);
    if (records) {
      write_ranks(*records, batch, summary->manifest, folder->path());
    } else {
      write_only_rank(summary->manifest, folder->path());
    }
    record_other_digests(summary->manifest, folder->path());
    write_manifest(*folder / "manifest.json", summary->manifest);
    folder->commit();
    return summary;
  };
  return run_ranks(layout.ranks(), run_rank, options.run)[0];
}

}  // namespace goldshard
