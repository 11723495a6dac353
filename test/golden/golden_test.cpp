#include "golden/golden.hpp"

#include "compare/selection.hpp"
#include "support/checks.hpp"
#include "support/jobs.hpp"
#include "train/trainer.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("the dtype and shape of each tensor are known before the step") {
  for (const auto& [model, dtype] : {std::pair{"gpt2", DType::f16},
                                     {"gpt_oss", DType::f32},
                                     {"qwen3", DType::bf16},
                                     {"deepseek_v3", DType::bf16}}) {
    const Job job = fixture_job(model, {.dtype = dtype, .dropout = 0.1});
    const TensorTypes types =
        traced_types(job, job.batches(0).input_ids.shape(), select_names(job, {}).kept);
    Trace trace;
    Trainer(job, Layout{}, Group()).step(0, &trace);
    for (const Traced& record : trace) {
      CAPTURE(record.name);
      CHECK(types.at(record.name).dtype == record.value.dtype());
      CHECK(types.at(record.name).shape == record.value.shape());
    }
    CHECK(types.size() == trace.size());
  }
}

}  // namespace
}  // namespace goldshard::test
