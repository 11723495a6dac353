#include "train/optimizer_file.hpp"

#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/parallel/sharding.hpp>

#include "support/checks.hpp"
#include "support/files.hpp"
#include "support/optimizers.hpp"

namespace goldshard::test {
namespace {

using Tensors = std::map<std::string, Tensor>;
namespace fs = std::filesystem;

struct Leg {
  int tp = 1;
  int dp = 1;
  Range steps = {};
  Partition partition = Partition::rows;
};

// Parameters of 7 and 3 elements, of which the second is tied. Returns the global state, and reads
// it from `file` first unless it starts at step 0.
Tensors run_leg(const Leg& leg, const fs::path& file) {
  const auto run_rank = [&](const Group& world) {
    const Group tensor = world.split(world.rank() / leg.tp);
    const Group data = world.split(world.rank() % leg.tp);
    const auto make = [&](const std::string& name, std::int64_t size) {
      const Tensor start =
          leg.steps.begin == 0 ? full({size}, 1.001) : SafetensorsReader(file).read(name);
      return shard_of(Parameter(name, start, {.dtype = DType::bf16}), tensor, 0,
                      shard_ranges(size, tensor, {.split = Split::balanced}));
    };
    const Parameters parameters{make("a", 7), make("b", 3)};
    Zero1 optimizer(parameters + Parameters{parameters[1]}, data, AdamW{},
                    {.max_grad_norm = 1, .partition = leg.partition});
    if (leg.steps.begin > 0) load_optimizer(optimizer, SafetensorsReader(file), 1);
    for (std::int64_t step = leg.steps.begin; step < leg.steps.end; ++step) {
      for (const Parameter& p : parameters) {
        const Tensor gradient = normal(p.slice(), {.name = p.name(), .step = step});
        give_gradient(p, cast(gradient * (data.is_main() ? 1 : 0), DType::bf16));
      }
      optimizer.step();
    }
    Trace mine = optimizer_records(optimizer);
    for (const Parameter& p : parameters) mine.push_back({p.name(), p.master(), p.slice()});
    Tensors state;
    for (const std::string name : {"a", "b"}) {
      for (const char* key : {"", ".exp_avg", ".exp_avg_sq", ".step"}) {
        state[name + key] = gather_whole(mine, name + key, world);
      }
    }
    return state;
  };
  return run_ranks(leg.tp * leg.dp, run_rank)[0];
}

void check_same(const Tensors& actual, const Tensors& expected) {
  for (const auto& entry : expected) {
    CAPTURE(entry.first);
    CHECK(same_bits(actual.at(entry.first), entry.second));
  }
}

TEST_CASE("saved optimizer state comes back, and goes on as dense does, under any ownership") {
  const ScratchFolder scratch;
  const fs::path file = scratch / "state.safetensors";
  const Tensors unbroken = run_leg({.steps = {0, 5}}, file);
  // At dp 4 a rank owns no row of "b", and with whole parameters two ranks own nothing at all.
  const std::vector<Leg> legs{
      {.dp = 2}, {.dp = 3}, {.tp = 2}, {.dp = 4}, {.dp = 4, .partition = Partition::parameters}};
  for (Leg first : legs) {
    first.steps = {0, 3};
    const Tensors saved = run_leg(first, file);
    CHECK(saved.at("b.step").item() == 3);
    write_safetensors(file, saved);
    for (Leg second : legs) {
      second.steps = {3, 3};
      check_same(run_leg(second, file), saved);
      second.steps = {3, 5};
      check_same(run_leg(second, file), unbroken);
    }
  }
}

TEST_CASE("a resumed AdamW goes on counting its steps") {
  const ScratchFolder scratch;
  const AdamW rule{.lr = 0.125, .eps = 0, .weight_decay = 0};
  const Parameter weight("w", zeros({1}));
  Optimizer before({weight}, rule);
  for (int step = 0; step < 3; ++step) {
    give_gradient(weight, ones({1}));
    before.step();
  }
  Tensors saved;
  for (const Traced& record : optimizer_records(before)) saved[record.name] = record.value;
  write_safetensors(scratch / "state", saved);

  Optimizer after({weight}, rule);
  load_optimizer(after, SafetensorsReader(scratch / "state"), 1);
  const double start = weight.master().item();
  give_gradient(weight, ones({1}));
  after.step();
  // A count that started again would move it 1.72 times as far.
  CHECK(start - weight.master().item() == doctest::Approx(rule.lr).epsilon(1e-5));
}

}  // namespace
}  // namespace goldshard::test
