#include <cmath>
#include <map>

#include "judge/verdicts.hpp"
#include "nn/tensor_core.hpp"

namespace goldshard::test {
namespace {

using enum Hardware;
using enum DType;

struct Unit {
  Hardware gpu;
  DType operands;
  DType result;

  // c plus the products at these indices of K, each of which is split into two factors.
  [[nodiscard]] double sum(const std::map<std::int64_t, double>& products, double c = 0) const {
    std::vector<double> a(products.rbegin()->first + 1);
    std::vector<double> b(a.size());
    for (const auto& [k, product] : products) {
      b[k] = std::ldexp(1.0, std::ilogb(product) / 2);
      a[k] = product / b[k];
    }
    return dot(a, b, c);
  }

  [[nodiscard]] double dot(const std::vector<double>& a, const std::vector<double>& b,
                           double c = 0) const {
    const std::int64_t depth = std::ssize(a);
    return mma(Tensor({1, depth}, a, operands), Tensor({depth, 1}, b, operands), gpu,
               {full({1, 1}, c), result})
        .item();
  }
};

struct Rules {
  Unit unit;
  std::int64_t block;
  int aligned_bits;
  int result_bits;
};

// As published, and apart from the table that is under test.
std::vector<Rules> published() {
  std::vector<Rules> all{{{v100, f16, f32}, 4, 23, 23}, {{v100, f16, f16}, 4, 23, 10}};
  for (const Hardware gpu : {a100, ada}) {
    all.insert(all.end(), {{{gpu, f16, f32}, 8, 24, 23},
                           {{gpu, f16, f16}, 8, 24, 10},
                           {{gpu, bf16, f32}, 8, 24, 23},
                           {{gpu, f32, f32}, 4, 24, 23}});
  }
  for (const Hardware gpu : {h100, b200}) {
    all.insert(all.end(), {{{gpu, f16, f32}, 16, 25, 23},
                           {{gpu, f16, f16}, 16, 25, 10},
                           {{gpu, bf16, f32}, 16, 25, 23},
                           {{gpu, f32, f32}, 8, 25, 23}});
  }
  for (const DType fp8 : {f8e4m3, f8e5m2}) {
    all.insert(all.end(), {{{ada, fp8, f32}, 16, 13, 13},
                           {{ada, fp8, f16}, 16, 13, 10},
                           {{h100, fp8, f32}, 32, 13, 13}});
  }
  return all;
}

constexpr double big = 0x1p14;

TEST_CASE("each parameter of each tensor core differs from its neighbours") {
  for (const Rules& rules : published()) {
    const Unit& unit = rules.unit;
    INFO(to_string(unit.gpu), ": ", to_string(unit.operands), " to ", to_string(unit.result));
    // Beside two products that cancel, the last aligned bit stays, and the next is cut towards
    // zero.
    const double last = std::ldexp(big, -rules.aligned_bits);
    CHECK(unit.sum({{0, big}, {1, -big}, {2, last}}) == last);
    CHECK(unit.sum({{0, big}, {1, -big}, {2, -1.5 * last}}) == -last);
    // It is lost up to the end of their block, and no further.
    CHECK(unit.sum({{0, big}, {1, -big}, {rules.block - 1, last / 2}}) == 0);
    CHECK(unit.sum({{0, big}, {1, -big}, {rules.block, last / 2}}) == last / 2);
    // 1.5 · 1.5 keeps the exponent 0, and a zero product has none.
    CHECK(unit.dot({192, -192, last * 16}, {192, 192, 0x1p-4}) == last);
    CHECK(unit.dot({0, 0x1p-6}, {448, 0x1p-6}) == 0x1p-12);
    // The accumulator is aligned with the products, and may set the exponent.
    CHECK(unit.sum({{0, big}, {1, -big}}, 1.5 * last) == last);
    CHECK(unit.sum({{0, -last / 2}}, big) == big);
    // A sum is cut to f32, but rounded to f16.
    const double place = std::ldexp(2 * big, -rules.result_bits);
    CHECK(unit.sum({{0, big}, {1, big}, {2, 1.5 * place}}) ==
          2 * big + (unit.result == f16 ? 2 : 1) * place);
  }
}

TEST_CASE("tensor cores at the ends of the range") {
  // A subnormal has the least normal exponent, so these products count as 2^0 and not as 2^-10.
  const Unit half{h100, f16, f32};
  CHECK(half.dot({0x1p-24, -0x1p-24, 0x1.8p-12}, {big, big, 0x1p-13}) == 0x1p-25);
  // Below the least exponent, alignment loses bits that would have moved the result.
  for (const auto& entry :
       std::map<Hardware, double>{{v100, 0x1p-42}, {a100, 0x1p-44}, {b200, 0x1p-46}}) {
    const Unit unit{entry.first, f16, f16};
    CHECK(unit.sum({{0, 0x1p-25}, {1, entry.second}}) == 0x1p-24);
    CHECK(unit.sum({{0, 0x1p-25}, {1, entry.second / 2}}) == 0);
  }
  for (const auto& entry : std::map<Hardware, double>{{ada, 0x1p-156}, {h100, 0x1p-158}}) {
    for (const Unit& unit : {Unit{entry.first, bf16, f32}, Unit{entry.first, f32, f32}}) {
      CHECK(unit.sum({{0, 0x1p-149}, {1, -entry.second}}) == 0);
      CHECK(unit.sum({{0, 0x1p-149}, {1, -entry.second / 2}}) == 0x1p-149);
    }
  }
  CHECK(Unit{a100, bf16, f32}.sum({{0, 0x1p200}, {1, -0x1p200}, {2, 0x1p127}}) == 0);
  CHECK(Unit{a100, bf16, f32}.sum({{0, 0x1p127}, {1, 0x1p127}}) == HUGE_VAL);
  CHECK(Unit{v100, f16, f16}.sum({{0, 65504}, {1, 16}, {4, -big}}) == HUGE_VAL);
  CHECK(std::isnan(half.dot({HUGE_VAL}, {0})));
  CHECK(std::isnan(half.dot({HUGE_VAL}, {1}, -HUGE_VAL)));
  CHECK(Unit{a100, f32, f32}.dot({1 + 0x1p-10 + 0x1.fp-11}, {1}) == 1 + 0x1p-10);
}

TEST_CASE("where fp8 runs as f16, pairs of products take turns, and c comes last") {
  for (const Unit& unit : {Unit{b200, f8e5m2, f32}, Unit{h100, f8e5m2, f16}}) {
    CHECK(unit.sum({{0, big}, {1, -big}, {29, 0x1p-12}}) == 0);
    CHECK(unit.sum({{0, big}, {1, -big}, {2, 0x1p-12}}) == 0x1p-12);
    CHECK(unit.sum({{0, big}, {1, -big}, {32, 0x1p-12}}) == 0x1p-12);
    CHECK(unit.sum({{0, big}, {1, -big}}, 0x1p-12) == 0x1p-12);
  }
}

TEST_CASE("the vectorized product has the bits of the plain function") {
  std::uint64_t seed = 0;
  for (const TensorCore& core : tensor_cores()) {
    for (const DType operands : core.operands) {
      // Ordinary values, small ones, and any bits at all, with infinities and NaNs.
      for (const double size :
           {1.0, std::ldexp(1.0, least_normal_exponent(operands) / 2 - 6), 0.0}) {
        INFO(to_string(core.gpus[0]), ": ", to_string(operands), " to ", to_string(core.result),
             " at ", size);
        const auto random = [&](const Shape& shape, DType dtype, double scale) {
          if (dtype == f32 && size == 0) dtype = bf16;
          if (size == 0)
            return bytes_as(dtype, cast(random_integers(shape, 1 << 16, {.seed = ++seed}),
                                        size_of(dtype) == 1 ? u8 : u16));
          const Tensor x = normal(shape, {.seed = ++seed});
          return cast(scale * x * exp(normal(shape, {.seed = ++seed})),
                      dtype == f32 ? bf16 : dtype);
        };
        const std::int64_t depth = size == 0 ? 9 : 35;
        const Tensor a = cast(random({2, 67, depth}, operands, size), operands);
        const Tensor b = cast(random({2, 69, depth}, operands, size), operands);
        const Tensor c = cast(random({2, 67, 69}, core.result, size * size), core.result);
        const std::vector<double> rows = a.to_vector();
        const std::vector<double> columns = b.to_vector();
        std::vector<double> plain = c.to_vector();
        for (std::size_t i = 0; i < plain.size(); ++i) {
          plain[i] = tensor_core_dot(
              core, operands, std::span(rows).subspan(i / 69 * depth, depth),
              std::span(columns).subspan((i / 69 / 67 * 69 + i % 69) * depth, depth), plain[i]);
        }
        CHECK(same_bits(tensor_core_product(core, a, transpose(b), c),
                        Tensor(c.shape(), plain, core.result)));
      }
    }
  }
}

TEST_CASE("mma takes any sizes, and refuses what was not measured") {
  const Tensor a = cast(normal({2, 5, 19}, {}), f16);
  const Tensor b = cast(normal({19, 3}, {.seed = 1}), f16);
  const Tensor out = mma(a, b, a100);
  CHECK(same_bits(out, mma(a, stack({b, b}), a100)));
  CHECK(same_bits(
      out,
      evaluate_op("mma", {{"a", a}, {"b", b}}, {{"hardware", "a100"}, {"ranks", 7}}).at("out")));
  CHECK(same_bits(mma(ones({2, 0}), ones({0, 3}), ada, {ones({2, 3})}), ones({2, 3})));
  CHECK_REFUSES(mma(a, cast(b, bf16), a100), "mixes");
  CHECK_REFUSES(mma(cast(a, bf16), cast(b, bf16), v100), "f16 to f32, f16 to f16");
  CHECK_REFUSES(mma(cast(a, bf16), cast(b, bf16), h100, {.dtype = f16}), "no measurement");
  CHECK_REFUSES(mma(a, transpose(b), a100), "[K, N]");
  CHECK_REFUSES(mma(a, b, a100, {ones({5, 3})}), "[2, 5, 3]");
  CHECK_REFUSES(evaluate_op("mma", {{"a", a}, {"b", b}}), "--hardware");
}

TEST_CASE("mma's judge demands every bit, and matmul's says whose they are") {
  const NamedTensors inputs{{"a", cast(normal({20, 96}, {}), f16)},
                            {"b", cast(normal({96, 12}, {.seed = 1}), f16)}};
  const auto on = [&](Hardware gpu) { return mma(inputs.at("a"), inputs.at("b"), gpu); };
  const auto last_bit_changed = [](const Tensor& x) {
    const Tensor bits = bytes_as(u32, x);
    return bytes_as(f32, select(equal(reshape(arange(240), {20, 12}), 239), bits + 1, bits));
  };
  const OpOptions options{{"hardware", "h100"}};
  CHECK(judge("mma", inputs, {{"out", on(h100)}}, options));
  CHECK_FALSE(judge("mma", inputs, {{"out", last_bit_changed(on(h100))}}, options));
  CHECK(cause_of(judge("mma", inputs, {{"out", on(ada)}}, options)) == "other-hardware");
  const Verdict zero = judge("mma", {{"a", zeros({1, 1})}, {"b", ones({1, 1})}},
                             {{"out", full({1, 1}, -0.0)}}, options);
  CHECK_FALSE(zero);
  CHECK(zero.report.find("unverified") != std::string::npos);

  const auto says = [&](const Tensor& out, const char* words) {
    return judge("matmul", inputs, {{"out", out}}, {{"out_dtype", f32}}).report.find(words) !=
           std::string::npos;
  };
  CHECK(says(on(a100), "tensor cores of a100 or ada"));
  CHECK_FALSE(says(on(a100), "h100"));
  CHECK(says(mma(inputs.at("a"), inputs.at("b"), v100, {.dtype = f16}),
             "v100 give when they add in f16"));
  CHECK_FALSE(says(last_bit_changed(on(a100)), "tensor cores"));
}

}  // namespace
}  // namespace goldshard::test
