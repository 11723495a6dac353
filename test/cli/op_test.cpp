#include <cmath>

#include "cli/program.hpp"
#include "io/safetensors.hpp"
#include "judge/ops/op.hpp"
#include "support/checks.hpp"

namespace goldshard::test {
namespace {

struct OpFiles {
  ScratchFolder scratch;
  std::filesystem::path out = scratch / "out.safetensors";

  [[nodiscard]] Arguments command(const std::string& line, const NamedTensors& inputs) const {
    write_safetensors(scratch / "in.safetensors", inputs);
    return words("op " + line) + Arguments{"--in", scratch / "in.safetensors", "--out", out};
  }

  [[nodiscard]] Arguments against(const NamedTensors& results) const {
    write_safetensors(scratch / "kernel.safetensors", results);
    return {"--against", scratch / "kernel.safetensors"};
  }
};

TEST_CASE_FIXTURE(OpFiles, "a mask under another name is refused") {
  const Tensor x = normal({1, 3, 1, 4}, {});
  check_bad_input(command("attention", {{"q", x}, {"k", x}, {"v", x}, {"attn_mask", ones({3, 3})}}),
                  {"attn_mask", "attention's mask"});
}

TEST_CASE_FIXTURE(OpFiles, "op writes its result, and lists tensors that it did not use") {
  const NamedTensors inputs{{"a", Tensor({1, 3}, {0x1p30, 1, -0x1p30}, DType::bf16)},
                            {"b", ones({3, 2}, DType::bf16)},
                            {"bais", ones({2})}};
  const auto result = run_json(command("matmul --ranks 2 --out-dtype f32", inputs));
  CHECK(same_bits(read_safetensors(out).at("out"), ones({1, 2})));
  CHECK(result.at("outputs").at("out").at("dtype") == "f32");
  CHECK(result.at("unused") == Arguments{"bais"});
}

TEST_CASE_FIXTURE(OpFiles, "op --against tells rounding from a bug") {
  const Arguments sum = command("sum", {{"x", Tensor({2, 3}, {1, 2, 3, 4, 5, 6})}});
  const auto near = run_json(sum + against({{"out", Tensor({2}, {6 + 0x1p-20, 15})}}));
  CHECK(near.at("verdict") == "pass");
  CHECK(near.at("compared").at("out").at("max_ulps") == 2);
  CHECK(near.at("compared").at("out").at("differing") == 1);

  for (const double wrong : {15.001, std::nan(""), HUGE_VAL}) {
    const auto far = run_json(sum + against({{"out", Tensor({2}, {6, wrong})}}), 1);
    CHECK(far.at("verdict") == "fail");
    CHECK(far.at("compared").at("out").at("worst").at("index")[0] == 1);
  }
  CHECK(run_program(sum + against({{"out", Tensor({2}, {6, 16})}})).out.find("16 instead of 15") !=
        std::string::npos);
  check_bad_input(sum + against({{"y", ones({2})}}), {"no result", "out"});
  check_bad_input(sum + against({{"out", ones({3})}}), {"f32[3]", "f32[2]"});
}

TEST_CASE_FIXTURE(OpFiles, "results under other names are refused, and a subset passes as one") {
  const Tensor q = normal({1, 3, 4, 8}, {});
  const Tensor kv = normal({1, 5, 2, 8}, {});
  NamedTensors kernel{{"q", q}, {"k", kv}, {"v", kv}, {"out.grad", q}};
  const Arguments attention = command("attention", kernel);
  run_json(attention);
  kernel["out"] = read_safetensors(out).at("out");
  kernel["top"] = zeros({1, 4, 3});
  CHECK(run_json(attention + against(kernel)).at("unknown") == Arguments{"top"});
  CHECK(run_program(attention + against(kernel))
            .out.ends_with("Only 1 of the op's 4 results could be judged.\n"));

  for (const Tensor& dk : {kv * 0, transpose(kv, 1, 2), reshape(kv, {5, 2, 8})}) {
    kernel["dk"] = dk;
    check_bad_input(attention + against(kernel), {"lacks k.grad, v.grad,", "\"dk\""});
  }
  kernel.merge(read_safetensors(out));
  const auto whole = run_json(attention + against(kernel));
  CHECK(whole.at("coverage") == 1);
  CHECK(whole.at("compared").at("k.grad").at("resolution") < 1e-5);
}

TEST_CASE_FIXTURE(OpFiles, "a pass gives its resolution, or says that nothing was shown") {
  const auto report = [&](double big) {
    const Arguments sum = command("sum", {{"x", Tensor({3}, {big, 1, -big})}});
    return run_program(sum + against({{"out", ones({})}})).out;
  };
  CHECK(report(1).find("every difference. The resolution is ") != std::string::npos);
  CHECK(report(1e9).find("To show more, use inputs whose terms do not cancel") !=
        std::string::npos);
  CHECK(report(1e9).find("INCONCLUSIVE") != std::string::npos);
  const auto doubled =
      run_json(command("sum", {{"x", ones({3})}}) + against({{"out", full({}, 6)}}), 1);
  CHECK(doubled.at("compared").at("out").at("cause") == "scaled");
}

TEST_CASE_FIXTURE(OpFiles, "masks and documents that do not fit are refused") {
  const Tensor x = ones({1, 4, 2, 8});
  const auto with = [&](const char* name, const Tensor& given) {
    return command("attention", {{"q", x}, {"k", x}, {"v", x}, {name, given}});
  };
  check_bad_input(with("mask", ones({3, 4})), {"mask", "[3, 4]"});
  for (const std::vector<double>& starts : {std::vector<double>{0, 3, 2, 4}, {1, 4}, {0, 5}})
    check_bad_input(with("cu_seqlens", Tensor({std::ssize(starts)}, starts, DType::i32)),
                    {"cu_seqlens"});
  check_bad_input(
      command("embedding", {{"weight", ones({2, 3})}, {"ids", full({1}, 2, DType::i64)}}), {"id"});
}

TEST_CASE_FIXTURE(OpFiles, "small inputs whose result cannot fit in memory are refused") {
  const Tensor line = ones({1, 1 << 20, 1, 1});
  check_bad_input(command("attention", {{"q", line}, {"k", line}, {"v", line}}), {"needs about"});
  const Tensor column = ones({1 << 20, 1});
  check_bad_input(command("matmul", {{"a", column}, {"b", transpose(column)}}), {"needs about"});
  const Arguments exp = command("exp", {{"x", column}}) + words("--memory-limit 0.1");
  run_json(exp);
  check_bad_input(exp + against({{"out", column}}), {"exp needs about", "--memory-limit"});
}

TEST_CASE_FIXTURE(OpFiles, "op refuses bad input with the cause, and writes nothing") {
  const NamedTensors x{{"x", ones({3, 2})}};
  check_bad_input(command("gemm", x), {"no op \"gemm\"", "matmul"});
  check_bad_input(command("matmul", x), {"no tensor \"a\""});
  check_bad_input(command("matmul", {{"a", ones({2, 3})}, {"b", ones({4, 2})}}),
                  {"b [(...), K, N]", "a [2, 3], b [4, 2]"});
  check_bad_input(command("sum", {{"x", ones({})}}), {"x [..., N]"});
  check_bad_input(command("exp", {{"x", ones({2}, DType::f64)}}), {"f64", "f32, f16 or bf16"});
  check_bad_input(command("exp --out-dtype i32", x), {"--out-dtype", "i32"});
  check_bad_input(command("rms_norm", {{"x", ones({2, 0})}}), {"empty last axis"});
  check_bad_input(command("sum --reduce max", x), {"does not take --reduce"});
  check_bad_input(command("all_reduce --ranks 2", x), {"3 ranks", "--ranks is 2"});
  check_bad_input(command("reduce_scatter", x), {"reduce_scatter", "3"});
  check_bad_input(command("broadcast --root 3", x), {"root", "3"});
  check_bad_input(command("relu", {{"x", ones({2})}, {"out.grad", ones({2}, DType::f16)}}),
                  {"out.grad is f16"});
  check_bad_input(command("exp", x) + Arguments{"--out", scratch / "in.safetensors"},
                  {"overwrite"});
  CHECK(scratch.names() == Arguments{"in.safetensors"});
}

TEST_CASE("--help and the manual list every op with its inputs") {
  const std::string help = run_program(words("op --help")).out;
  const std::string manual = contents_of("../docs/ops.md");
  for (const Op& op : all_ops()) {
    CAPTURE(op.name);
    CHECK(help.find(describe_inputs(op)) != std::string::npos);
    const std::size_t row = manual.find("`" + op.name + "`", manual.find("| Op |"));
    REQUIRE(row != std::string::npos);
    CHECK(manual.find("| " + describe_inputs(op) + " |", row) < manual.find('\n', row));
  }
}

}  // namespace
}  // namespace goldshard::test
