#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include <goldshard/kernels/suite.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "judge/cases/op_cases.hpp"
#include "judge/cases/search.hpp"
#include "judge/cases/values.hpp"
#include "judge/ops/op.hpp"

namespace goldshard::test {
namespace {

using doctest::Contains;

Kernel relu_of(const std::function<std::int64_t(std::int64_t)>& count) {
  return [=](const KernelCall& call) {
    const auto* x = call.input<float>("x");
    auto* out = call.result<float>("out");
    for (std::int64_t i = 0; i < count(call.size("rows")); ++i) out[i] = x[i] < 0 ? 0 : x[i];
  };
}

const Kernel right_relu = relu_of([](std::int64_t n) { return n; });

TEST_CASE("every op has a suite that its own reference passes, with every option varied") {
  for (const Op& op : all_ops()) {
    CAPTURE(op.name);
    std::string choices = "cases=8";
    for (const cases::Knob& knob : cases::space_of(op.name, "").knobs) {
      if (knob.is_closed) choices += " " + knob.name + "=any";
      if (knob.sizes.size() > 100)
        choices += text(" ", knob.name, "=", knob.sizes[0], "|", knob.sizes[4], "|", knob.sizes[8]);
    }
    const auto reference = [&](const KernelCall& call) {
      for (const auto& [name, x] : evaluate_op(op.name, call.inputs(), call.options()))
        call.set(name, x);
    };
    CHECK(check_kernel(op.name, reference, choices));
  }
}

TEST_CASE("one round of a suite has the hard sizes, and attention's corners") {
  std::set<std::int64_t> sizes;
  const cases::Space sums = cases::space_of("sum", "");
  for (std::int64_t number = 0; number < sums.round(); ++number)
    sizes.insert(std::stoll(sums.words(sums.draw(number)).at("N")));
  CHECK(sizes.contains(1));
  CHECK(*sizes.lower_bound(1 << 15) < 1 << 16);
  CHECK(*sizes.rbegin() > 1 << 16);
  for (const int rest : {0, 1, 7})
    CHECK(std::any_of(sizes.begin(), sizes.end(), [&](auto n) { return n > 6 && n % 8 == rest; }));

  bool decodes = false;
  bool lacks_keys = false;
  const cases::Space attention = cases::space_of("attention", "");
  for (std::int64_t number = 0; number < cases::suite_length(attention); ++number) {
    const cases::Words words = attention.words(attention.draw(number));
    const std::int64_t queries = std::stoll(words.at("T"));
    const std::int64_t keys = std::stoll(words.at("S"));
    decodes |= queries == 1 && keys > 4000 && words.at("keys") != "same";
    lacks_keys |= queries > keys && words.at("keys") == "free";
  }
  CHECK(decodes);
  CHECK(lacks_keys);
}

TEST_CASE("a case's line gives that very case, whatever else was chosen") {
  const cases::Space space =
      cases::space_of("layer_norm", "dtype=f16|bf16 N=8..64/8 eps=any seed=3");
  for (std::int64_t number = 0; number < 12; ++number) {
    const cases::Case own = space.draw(number);
    const cases::Space one = cases::space_of("layer_norm", space.line(own));
    const cases::OpCase first = cases::case_of("layer_norm", space, own);
    const cases::OpCase second = cases::case_of("layer_norm", one, one.draw(0));
    CHECK(first.sizes.at("N") % 8 == 0);
    CHECK(first.options.at("eps").text() == second.options.at("eps").text());
    for (const auto& [name, x] : first.inputs) CHECK(same_bits(x, second.inputs.at(name)));
  }
}

TEST_CASE("hard values are finite, keep zeros and infinities, and stay in their domain") {
  const Tensor drawn = cast(uniform(Shape{9, 70}, {.seed = 1}) * 400 + 1, DType::f16);
  const Tensor column = arange(70);
  const Tensor x = select(equal(column, 3), 0, select(equal(column, 4), HUGE_VAL, drawn));
  for (const std::string& kind : cases::kinds_of_floats()) {
    CAPTURE(kind);
    const Tensor hard = cases::hardened(x, kind, 5, {.least = 0});
    CHECK(same_bits(equal(hard, 0), equal(x, 0)));
    CHECK(same_bits(is_finite(hard), is_finite(x)));
    CHECK(all(greater_equal(hard, 0)));
    CHECK(bool(same_bits(cases::hardened(x, kind, 5), x)) == (kind == "normal"));
  }
  const auto ends = cases::hardened(arange({1, 9}), "empty_groups", 2).to_vector<std::int64_t>();
  CHECK(std::is_sorted(ends.begin(), ends.end()));
  CHECK(ends.back() == 8);
  CHECK(std::set(ends.begin(), ends.end()).size() + (ends[0] == 0 ? 0 : 1) <= 8);
}

TEST_CASE("a failure shrinks to the least size that shows it") {
  const Kernel wraps = relu_of([](std::int64_t n) { return std::min<std::int64_t>(n, 32768); });
  const SuiteVerdict found = check_kernel("relu", wraps);
  CHECK(found.status == Status::fail);
  CHECK(found.failing_case.starts_with("rows=32769 case="));
  CHECK(found.report.find(found.failing_case) != std::string::npos);
  CHECK(check_kernel("relu", wraps, found.failing_case).status == Status::fail);
  CHECK(check_kernel("relu", wraps, "rows=1..32768 cases=30"));
}

TEST_CASE("a write beyond a result, or to an input, fails") {
  const SuiteVerdict beyond = check_kernel("relu", relu_of([](std::int64_t n) { return n + 1; }));
  CHECK(beyond.tensors.at(0).cause == "overwrite");
  const auto in_place = [](const KernelCall& call) {
    right_relu(call);
    *static_cast<float*>(call.input_memory("x").data) = 7;
  };
  CHECK(check_kernel("relu", in_place).tensors.at(0).cause == "overwrite");
  CHECK(check_kernel("relu", in_place, "allow=overwrite cases=5"));
}

TEST_CASE("a suite in which nothing was shown does not pass") {
  const SuiteVerdict idle = check_kernel(
      "relu", [](const KernelCall&) {}, "cases=9");
  CHECK(idle.status == Status::inconclusive);
  CHECK(idle.declined == 9);
  const auto overflows = [](const KernelCall& call) { call.set("out", exp(call["x"])); };
  const SuiteVerdict huge = check_kernel("exp", overflows, "x=far_raised rows=50 cases=3");
  CHECK(huge.status == Status::inconclusive);
  CHECK(huge.uncounted == 3);
}

TEST_CASE("a suite that is mostly declined does not pass, and each listed size is tried") {
  std::set<std::int64_t> seen;
  const auto picky = [&](const KernelCall& call) {
    seen.insert(call.size("rows"));
    if (call.size("rows") == 3) right_relu(call);
  };
  const std::string sizes =
      "rows=1|2|3|4|5|6|7|8|9|10|11|12|13|14 x=normal out.grad=normal cases=15";
  CHECK(check_kernel("relu", picky, sizes).status == Status::inconclusive);
  CHECK(seen.size() == 14);
}

TEST_CASE("the right GELU passes where both forms are equal to rounding") {
  const auto reference = [](const KernelCall& call) {
    call.set("x.grad", evaluate_op("gelu_tanh", call.inputs()).at("x.grad"));
  };
  CHECK(check_kernel("gelu_tanh", reference, "rows=97 x=tiny case=495791"));
  const auto plain = [](const KernelCall& call) {
    call.set("out", call["x"] * (1 + erf(call["x"] * std::sqrt(0.5))) / 2);
  };
  CHECK(check_kernel("gelu", plain, "rows=60..200 x=large cases=20"));
}

TEST_CASE("experts whose gates are huge still have a tolerance") {
  const auto rounder = [](const KernelCall& call) {
    call.set("out", evaluate_op("experts", call.inputs()).at("out") * (1 + 0x1p-23));
  };
  CHECK(check_kernel("experts", rounder, "E=1 k=1 D=9 F=22 N=71 gate_up=huge case=1"));
  const auto in_f32 = [](const KernelCall& call) {
    NamedTensors wide = call.inputs();
    for (auto& [name, x] : wide) x = is_float(x.dtype()) ? cast(x, DType::f32) : x;
    call.set("out", cast(evaluate_op("experts", wide).at("out"), DType::bf16));
  };
  const char* huge = "E=3 k=1 D=56 F=8 N=127 dtype=bf16 x=huge gate_up=huge down=huge case=147099";
  CHECK(check_kernel("experts", in_f32, huge));
}

TEST_CASE("a bias may be added to a stored product, although its column then rounds alike") {
  const auto unfused = [](const KernelCall& call) {
    call.set("out", matmul(call["a"], call["b"]) + call["bias"]);
  };
  CHECK(check_kernel("matmul", unfused,
                     "M=60 K=13 N=38 dtype=f16 with_bias=1 a=far_lowered case=166919"));
}

TEST_CASE("an allowed 16-bit sum passes in any order, even for one query") {
  const auto narrow = [](const KernelCall& call) {
    const Tensor keys = reshape(cast(call["k"], DType::f32), {-1, 64});
    const Tensor p = exp(matmul(keys, reshape(cast(call["q"], DType::f32), {64, 1})) / 8);
    const Tensor terms = p * reshape(cast(call["v"], DType::f32), {-1, 64});
    Tensor total = zeros({1, 64}, DType::f16);
    for (std::int64_t key = keys.size(0); key > 0; --key)
      total = cast(cast(total, DType::f32) + slice(terms, 0, {key - 1, key}), DType::f16);
    call.set("out", cast(reshape(cast(total, DType::f32) / sum(p), {1, 1, 1, 64}), DType::f16));
  };
  const std::string one = "B=1 T=1 S=3489 KV=1 group=1 D=64 dtype=f16 case=176871";
  CHECK(check_kernel("attention", narrow, one).status == Status::fail);
  CHECK(check_kernel("attention", narrow, one + " allow=narrow-accumulator"));
}

TEST_CASE("an f16 gradient that is off by one subnormal step is not counted") {
  const auto status_if = [](double error) {
    const Tensor x = Tensor({2}, {1, 1}, DType::f16);
    const NamedTensors inputs{{"x", x}, {"out.grad", Tensor({2}, {1, 0}, DType::f16)}};
    return cases::judge_case("relu", inputs, {{"x.grad", Tensor({2}, {1, error}, DType::f16)}}, {})
        .status;
  };
  CHECK(status_if(0) == Status::pass);
  CHECK(status_if(0x1p-23) != Status::fail);
  CHECK(status_if(0x1p-20) == Status::fail);
}

TEST_CASE("a failure near its tolerance counts only if it recurs") {
  const auto status_if = [](double ratio, std::uint64_t failing_seeds) {
    const cases::Space space{.knobs = {cases::size_knob("n", 1, 1)}, .only = 0};
    return cases::search(space,
                         [&](const cases::Case& own) {
                           const Status status =
                               own.seed < failing_seeds ? Status::fail : Status::pass;
                           return Verdict{{{.ratio = ratio, .status = status}}, "", status};
                         })
        .status;
  };
  CHECK(status_if(1.2, 1) == Status::inconclusive);
  CHECK(status_if(1.2, 3) == Status::fail);
  CHECK(status_if(9, 1) == Status::fail);
}

TEST_CASE("a kernel's exception is a failure, and a slip in its glue an error") {
  const auto throws = [](const KernelCall& call) {
    if (call.size("rows") > 99) throw std::runtime_error("too long");
    right_relu(call);
  };
  const SuiteVerdict found = check_kernel("relu", throws);
  CHECK(found.failing_case.starts_with("rows=100 "));
  CHECK(found.report.find("too long") != std::string::npos);

  const auto refuses = [](const Kernel& kernel, const char* choices, const char* words) {
    CHECK_THROWS_WITH_AS((void)check_kernel("relu", kernel, choices), Contains(words), InputError);
  };
  refuses(right_relu, "dtype=f16", "x is f16, but the kernel asks for elements of 4 bytes");
  refuses(right_relu, "dtype=f64", "dtype takes f32, f16, bf16");
  refuses(right_relu, "N=3", "the names are rows, ");
  refuses(right_relu, "rows=9..3", "\"rows=9..3\"");
  refuses(right_relu, "rows=0", "at least 1");
  refuses(right_relu, "rows=99999999999", "too large");
  refuses(right_relu, "rows = 3", "without spaces");
  refuses(right_relu, "x=odd", "it takes normal, large");
  refuses([](const KernelCall& call) { (void)call.result<float>("y"); }, "", "no result \"y\"");
  refuses([](const KernelCall& call) { (void)call.input<float>("w"); }, "", "no tensor \"w\"");
}

}  // namespace
}  // namespace goldshard::test
