// `grouped_matmul` and `experts`: their values, and the faults that their kernels have had.

#include <array>
#include <cmath>

#include "judge/op_verdicts.hpp"
#include "support/oracle.hpp"
#include "support/plain_kernels.hpp"

namespace goldshard::test {
namespace {

constexpr std::array dtypes{DType::f32, DType::f16, DType::bf16};

Tensor matrix(const Tensor& all, std::int64_t which) {
  return reshape(slice(all, 0, {which, which + 1}), {all.size(1), all.size(2)});
}

NamedTensors with(NamedTensors inputs, const std::string& name, const Tensor& value) {
  inputs[name] = value;
  return inputs;
}

void check_ranks_change_no_bit(const std::string& op, const NamedTensors& inputs) {
  const NamedTensors dense = OpBench(op, inputs).ours();
  for (const int ranks : {2, 3, 7}) {
    const OpBench split(op, inputs, {.ranks = ranks});
    for (const auto& result : dense)
      CHECK_MESSAGE(same_bits(split.ours().at(result.first), result.second), result.first);
  }
}

// The second group is empty, and the last three rows are in none.
NamedTensors grouped_inputs(DType dtype) {
  return {{"a", noise({40, 200}, "a", dtype)},
          {"b", noise({4, 200, 24}, "b", dtype)},
          {"offsets", Tensor({4}, {7, 7, 19, 37}, DType::i32)},
          {"out.grad", noise({40, 24}, "dy", dtype)}};
}

TEST_CASE(
    "each group is an exact product, an empty one has no gradient, and the rest is not read") {
  for (const DType dtype : dtypes) {
    NamedTensors in = grouped_inputs(dtype);
    for (const char* name : {"a", "out.grad"})
      in[name] = select(unsqueeze(less(arange(40), 37), 1), in[name], NAN);
    const NamedTensors ours = OpBench("grouped_matmul", in).ours();
    for (const auto& [g, rows] : {std::pair{0, Range{0, 7}}, {2, {7, 19}}, {3, {19, 37}}}) {
      const Tensor a = slice(in["a"], 0, rows);
      const Tensor b = matrix(in["b"], g);
      const Tensor dy = slice(in["out.grad"], 0, rows);
      CHECK(same_bits(slice(ours.at("out"), 0, rows), exact_matmul(a, b, dtype)));
      CHECK(same_bits(slice(ours.at("a.grad"), 0, rows), exact_matmul(dy, transpose(b), dtype)));
      CHECK(same_bits(matrix(ours.at("b.grad"), g), exact_matmul(transpose(a), dy, dtype)));
    }
    CHECK(same_bits(matrix(ours.at("b.grad"), 1), zeros({200, 24}, dtype)));
    CHECK(same_bits(slice(ours.at("out"), 0, {37, 40}), zeros({3, 24}, dtype)));
    check_ranks_change_no_bit("grouped_matmul", in);
  }
}

TEST_CASE(
    "a kernel may leave anything past the last offset, but not in an empty group's gradient") {
  const OpBench bench("grouped_matmul", grouped_inputs(DType::bf16));
  const auto spoilt = [&](const char* name, double first) {
    const Tensor& x = bench.ours().at(name);
    return NamedTensors{{name, select(unsqueeze(less(arange(40), first), 1), x, NAN)}};
  };
  for (const char* name : {"out", "a.grad"}) {
    CHECK(bench.verdict(spoilt(name, 37)) == "pass");
    CHECK(bench.verdict(spoilt(name, 36)) == "non-finite");
  }
  const Tensor is_empty = reshape(equal(arange(4), 1), {4, 1, 1});
  const NamedTensors stale{{"b.grad", select(is_empty, 1e-6, bench.ours().at("b.grad"))}};
  CHECK(bench.judged(stale).status() == Status::fail);
}

TEST_CASE("offsets that fall or pass the last row are refused") {
  const auto run = [](const std::vector<double>& offsets) {
    return out_of("grouped_matmul",
                  with(grouped_inputs(DType::f32), "offsets", Tensor({4}, offsets, DType::i64)));
  };
  CHECK_REFUSES(run({7, 0, 12, 18}), "offsets[1] is 0, but must be from 7 to 40");
  CHECK_REFUSES(run({-1, 0, 12, 18}), "offsets[0] is -1");
  CHECK_REFUSES(run({7, 7, 12, 41}), "offsets[3] is 41");
  CHECK(same_bits(run({0, 0, 0, 0}), zeros({40, 24})));
}

TEST_CASE("the mistakes of a grouped product are named, and so are those of a plain one") {
  for (const DType dtype : dtypes) {
    CAPTURE(to_string(dtype));
    const NamedTensors in = grouped_inputs(dtype);
    const OpBench bench("grouped_matmul", in);
    for (const auto& [offsets, words] :
         {std::pair{std::vector<double>{37, 37, 37, 37}, "the first matrix"},
          {{9, 18, 27, 37}, "equally large"},
          {{8, 8, 20, 37}, "one row late"},
          {{6, 6, 18, 37}, "one row early"},
          {{7, 14, 33, 37}, "the groups' sizes"},
          {{7, 19, 37, 37}, "an empty group"}}) {
      const OpBench wrong("grouped_matmul", with(in, "offsets", Tensor({4}, offsets, DType::i32)));
      for (const auto& result : wrong.ours()) CHECK(bench.names({result}, "group-offsets", words));
    }
    const Tensor short_of_a_tile = select(less(arange(200), 192), in.at("a"), 0);
    CHECK(bench.verdict(out_of("grouped_matmul", with(in, "a", short_of_a_tile))) == "lost-terms");
  }
}

// Expert 3 of 5 gets no token, and some tokens have an expert twice.
NamedTensors expert_inputs(DType dtype) {
  const Tensor ids = cast(uniform({12, 3}, {.name = "ids"}) * 4, DType::i64);
  return {{"x", noise({12, 96}, "x", dtype)},
          {"gate_up", noise({5, 80, 96}, "gate_up", dtype) / 8},
          {"down", noise({5, 96, 40}, "down", dtype) / 8},
          {"indices", select(equal(ids, 3), 4, ids)},
          {"weights", cast(uniform({12, 3}, {.name = "weights"}), dtype)},
          {"out.grad", noise({12, 96}, "dy", dtype)}};
}

// A slot at a time, with every step stored in the inputs' dtype.
struct PlainExperts {
  Variable (*activation)(const Variable&) = silu;
  bool weighs_inputs = false;
  std::function<Tensor(const Tensor&, const Tensor&)> product = [](const auto& a, const auto& b) {
    return matmul(a, b);
  };

  [[nodiscard]] Tensor operator()(const NamedTensors& in) const {
    const auto ids = in.at("indices").to_vector<std::int64_t>();
    const std::vector<double> weights = in.at("weights").to_vector();
    const std::int64_t slots = in.at("indices").size(1);
    const std::int64_t width = in.at("down").size(2);
    std::vector<Tensor> rows;
    for (std::int64_t token = 0; token < in.at("x").size(0); ++token) {
      const Tensor x = slice(in.at("x"), 0, {token, token + 1});
      Tensor& total = rows.emplace_back(zeros(x.shape(), x.dtype()));
      for (std::int64_t slot = 0; slot < slots; ++slot) {
        const std::int64_t e = ids[token * slots + slot];
        const double w = weights[token * slots + slot];
        const Tensor both =
            product(weighs_inputs ? x * w : x, transpose(matrix(in.at("gate_up"), e)));
        const std::vector<Tensor> halves = split(both, 1, {width, width});
        const Tensor h = activation(constant(halves[0])).value() * halves[1];
        total = total + product(h, transpose(matrix(in.at("down"), e))) * (weighs_inputs ? 1 : w);
      }
    }
    return concatenate(rows, 0);
  }
};

TEST_CASE("the experts' gradients agree with finite differences of a plain loop in f64") {
  const NamedTensors in = expert_inputs(DType::f32);
  const NamedTensors ours = OpBench("experts", in).ours();
  NamedTensors exact = in;
  for (auto& [name, x] : exact) x = is_float(x.dtype()) ? cast(x, DType::f64) : x;
  CHECK(relative_error(cast(ours.at("out"), DType::f64), PlainExperts{}(exact)) < 1e-6);
  for (const std::string name : {"x", "gate_up", "down", "weights"}) {
    const Tensor step = noise(in.at(name).shape(), "step", DType::f64) * 1e-6;
    const Tensor change = PlainExperts{}(with(exact, name, exact.at(name) + step)) -
                          PlainExperts{}(with(exact, name, exact.at(name) - step));
    const double predicted = sum(cast(ours.at(name + ".grad"), DType::f64) * step).item();
    CHECK_MESSAGE(std::abs(sum(change * exact.at("out.grad")).item() / (2 * predicted) - 1) < 1e-5,
                  name);
  }
  CHECK(same_bits(matrix(ours.at("gate_up.grad"), 3), zeros({80, 96})));
  CHECK(same_bits(matrix(ours.at("down.grad"), 3), zeros({96, 40})));
}

TEST_CASE("ranks change no bit of the experts, even if some have no token") {
  for (const DType dtype : dtypes) {
    NamedTensors in = expert_inputs(dtype);
    check_ranks_change_no_bit("experts", with(in, "weights", wide(in.at("weights"))));
    for (auto& [name, x] : in) x = x.ndim() == 2 ? slice(x, 0, {0, 5}) : x;
    check_ranks_change_no_bit("experts", in);
  }
}

TEST_CASE("experts refuse an index that is no expert's, and matrices that do not fit") {
  const NamedTensors in = expert_inputs(DType::f32);
  CHECK_REFUSES(out_of("experts", with(in, "indices", in.at("indices") + 1)), "experts: index 5");
  CHECK_REFUSES(out_of("experts", with(in, "indices", in.at("indices") - 1)), "has 5 experts");
  CHECK_REFUSES(out_of("experts", with(in, "down", zeros({5, 96, 80}))), "must be [E, 2F, D]");
}

TEST_CASE("a token may have one expert in all its slots, which then all round alike") {
  NamedTensors in = expert_inputs(DType::bf16);
  in["indices"] = zeros({12, 16}, DType::i64);
  in["weights"] = full({12, 16}, 0.0625, DType::bf16);
  const OpBench bench("experts", in);
  CHECK(bench.verdict(PlainExperts{}(in)) == "pass");
  // With other values in the place of ours, ours are held to the formula.
  const Op op = find_op("experts");
  NamedTensors others = bench.ours();
  for (auto& [name, x] : others) x = x * 2;
  CHECK(judge(op, read_call(op, as_source(in), {}), others, as_source(bench.ours())).status() ==
        Status::pass);
}

TEST_CASE("the mistakes of fused experts are named") {
  for (const DType dtype : dtypes) {
    CAPTURE(to_string(dtype));
    const NamedTensors in = expert_inputs(dtype);
    const OpBench bench("experts", in);
    CHECK(bench.verdict(PlainExperts{}(in)) == "pass");
    CHECK(bench.verdict(PlainExperts{.activation = relu}(in)) == "other-activation");
    CHECK(bench.names({{"out", PlainExperts{.weighs_inputs = true}(in)}}, "expert-weights",
                      "before"));
    const auto check = [&](const char* name, const Tensor& wrong, const char* cause,
                           const char* words) {
      CHECK(bench.names({{"out", PlainExperts{}(with(in, name, wrong))}}, cause, words));
    };
    const Tensor& both = in.at("gate_up");
    check("gate_up", concatenate({slice(both, 1, {40, 80}), slice(both, 1, {0, 40})}, 1),
          "permuted", "change places");
    check("gate_up", take(both, 1, concatenate({2 * arange(40), 2 * arange(40) + 1}, 0)),
          "permuted", "alternate");
    const Tensor& w = in.at("weights");
    check("weights", ones(w.shape()), "expert-weights", "left out");
    check("weights", wide(w) / row_sums(wide(w)), "expert-weights", "divided by their sum");
    check("weights", select(equal(arange(3), 2), 0, w), "lost-terms", "last slot");
    const Tensor& ids = in.at("indices");
    check("weights", select(equal(ids, unsqueeze(max(ids, 1), 1)), w, 0), "lost-terms",
          "overwrites");
    std::vector<double> once = w.to_vector();
    const std::vector<double> all = ids.to_vector();
    for (std::size_t i = 0; i < all.size(); ++i) {
      for (std::size_t later = i + 1; later % 3 != 0; ++later)
        once[i] *= all[later] == all[i] ? 0 : 1;
    }
    check("weights", Tensor(w.shape(), once), "lost-terms", "the same expert");
  }
}

TEST_CASE("experts that lose digits fail, unless that is allowed") {
  const auto check = [](const NamedTensors& in, const PlainExperts& kernel, const char* cause) {
    const Tensor out = kernel(in);
    CHECK(OpBench("experts", in).verdict(out) == cause);
    CHECK(OpBench("experts", in, {.allowed = {cause}}).verdict(out) == "pass");
  };
  check(expert_inputs(DType::f32),
        {.product = [](const auto& a, const auto& b) { return matmul(cut(a, 13), cut(b, 13)); }},
        "tf32");
  NamedTensors wider = expert_inputs(DType::f16);
  wider.erase("out.grad");
  wider["x"] = noise({12, 1024}, "x", DType::f16);
  wider["gate_up"] = noise({5, 80, 1024}, "gate_up", DType::f16) / 32;
  wider["down"] = noise({5, 1024, 40}, "down", DType::f16) / 8;
  const auto in_f16 = [](const Tensor& a, const Tensor& b) {
    return running_sum(b.size(0), DType::f16, [&](std::int64_t k) {
      return wide(slice(a, 1, {k, k + 1})) * wide(slice(b, 0, {k, k + 1}));
    });
  };
  check(wider, {.product = in_f16}, "narrow-accumulator");
}

}  // namespace
}  // namespace goldshard::test
