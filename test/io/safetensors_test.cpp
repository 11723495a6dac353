#include "io/safetensors.hpp"

#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <future>

#include <doctest/doctest.h>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "core/text.hpp"
#include "support/files.hpp"

namespace goldshard::test {
namespace {

using namespace std::string_literals;
namespace fs = std::filesystem;
using Names = std::vector<std::string>;

const std::string one_and_two = "\0\0\x80\x3f\0\0\0\x40"s;

std::string length_field(std::uint64_t length) {
  return {reinterpret_cast<const char*>(&length), sizeof length};
}

std::string raw_file(const std::string& header, const std::string& data = one_and_two) {
  return length_field(header.size()) + header + data;
}

std::string entry(const char* name, const char* dtype, const Shape& shape, const Shape& offsets) {
  return text('"', name, R"(":{"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":)",
              offsets, '}');
}

const std::string entry_b = entry("b", "F32", {2}, {0, 8});

SafetensorsReader opened(const std::string& bytes) {
  return SafetensorsReader(ScratchFolder().write("x.safetensors", bytes));
}

Tensor random_tensor(DType dtype, std::mt19937& random) {
  Shape shape(random() % 4);
  for (std::int64_t& size : shape) size = static_cast<std::int64_t>(random() % 6);
  std::string bytes(numel(shape) * size_of(dtype), '\0');
  for (char& byte : bytes) byte = static_cast<char>(random() % (dtype == DType::boolean ? 2 : 100));
  return Tensor::from_bytes(shape, dtype, bytes.data(), std::ssize(bytes));
}

Slice random_slice(const Shape& shape, std::mt19937& random) {
  Slice part(shape);
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const auto up_to = [&](std::int64_t last) { return std::int64_t(random() % (last + 1)); };
    const std::int64_t late = up_to(shape[axis]);
    const std::int64_t early = up_to(late);
    part = part.with(axis, {Range{late, shape[axis]}, Range{up_to(early), early}});
  }
  return part;
}

TEST_CASE("safetensors data is found behind a header of any length, aligned or not") {
  const std::string header =
      text('{', entry("a", "U8", {3}, {0, 3}), ',', entry("b", "F32", {2}, {3, 11}));
  for (std::size_t spaces = 0; spaces < 8; ++spaces) {
    for (const std::string& end :
         {std::string(spaces, ' ') + "}", "}" + std::string(spaces, ' ')}) {
      const SafetensorsReader file = opened(raw_file(header + end, "\1\2\3" + one_and_two));
      CHECK(same_bits(file.read("a"), Tensor({3}, {1, 2, 3}, DType::u8)));
      CHECK(same_bits(file.read("b"), Tensor({2}, {1, 2})));
    }
  }
}

TEST_CASE("safetensors metadata may be absent, empty or anywhere, and is never a tensor") {
  CHECK(opened(raw_file("{" + entry_b + "}")).names() == Names{"b"});
  for (const char* value : {"{}", "null", R"({"k":"v"})"}) {
    const std::string metadata = "\"__metadata__\":"s + value;
    for (const std::string& both : {text(metadata, ',', entry_b), text(entry_b, ',', metadata)}) {
      const SafetensorsReader file = opened(raw_file("{" + both + "}"));
      CHECK(file.names() == Names{"b"});
      CHECK(file.metadata() == (value[1] == '"' ? Metadata{{"k", "v"}} : Metadata{}));
    }
  }
}

TEST_CASE("empty tensors may share their offsets with others") {
  const SafetensorsReader file =
      opened(raw_file(text('{', entry("z", "F32", {0, 3}, {0, 0}), ',', entry_b, ',',
                           entry("a", "F32", {0}, {8, 8}), '}')));
  CHECK(same_bits(file.read("z"), zeros({0, 3})));
  CHECK(same_bits(file.read("b"), Tensor({2}, {1, 2})));
  CHECK(same_bits(file.read("a"), zeros({0})));
}

TEST_CASE("the writer pads with spaces, aligns each tensor, keeps scalars, and names a format") {
  const ScratchFolder folder;
  write_safetensors(folder / "x", {{"a", Tensor({1}, {7}, DType::u8)}, {"loss", full({}, 2.5)}});
  CHECK(contents_of(folder / "x") ==
        raw_file(R"({"__metadata__":{"format":"pt"},)"
                 R"("a":{"data_offsets":[4,5],"dtype":"U8","shape":[1]},)"
                 R"("loss":{"data_offsets":[0,4],"dtype":"F32","shape":[]}}     )",
                 "\0\0\x20\x40\7"s));
  CHECK(same_bits(SafetensorsReader(folder / "x").read("loss", Slice()), full({}, 2.5)));
  CHECK(folder.names() == Names{"x"});
}

TEST_CASE("random tensors of every dtype come back whole and in slices") {
  const ScratchFolder folder;
  std::mt19937 random(1);
  std::map<std::string, Tensor> tensors;
  for (int i = 0; i < 300; ++i) {
    tensors[text("té\"", i)] = random_tensor(static_cast<DType>(i % 16), random);
  }
  write_safetensors(folder / "x", tensors, {{"note", "a\nb"}});
  const SafetensorsReader file(folder / "x");
  CHECK(file.metadata().at("note") == "a\nb");
  for (const auto& [name, tensor] : tensors) {
    const Slice part = random_slice(tensor.shape(), random);
    CHECK(same_bits(file.read(name), tensor));
    CHECK(same_bits(file.read(name, part), slice(tensor, part)));
  }
}

TEST_CASE("threads read their slices of one file at once") {
  const ScratchFolder folder;
  const Tensor whole = transpose(reshape(arange(4000), {4, 1000}));
  write_safetensors(folder / "x", {{"w", whole}});
  const SafetensorsReader file(folder / "x");
  std::vector<std::future<Tensor>> columns(4);
  for (int i = 0; i < 4; ++i) {
    const Slice column = Slice(whole.shape()).with(1, Range{i, i + 1});
    columns[i] = std::async(std::launch::async, [&, column] { return file.read("w", column); });
  }
  for (int i = 0; i < 4; ++i) CHECK(same_bits(columns[i].get(), slice(whole, 1, {i, i + 1})));
}

TEST_CASE("a slice is read from beyond 8 GiB without reading the rest") {
  const ScratchFolder folder;
  const Shape shape{65537, 32768};
  const std::string start = raw_file(text('{', entry("w", "F32", shape, {0, 8590065664}), '}'), "");
  const fs::path path = folder.write("sparse", start);
  fs::resize_file(path, start.size() + 8590065664 - 8);
  std::ofstream(path, std::ios::app | std::ios::binary) << one_and_two;
  const Slice last = Slice(shape).with(0, Range{65536, 65537}).with(1, Range{32765, 32768});
  CHECK(same_bits(SafetensorsReader(path).read("w", last), Tensor({1, 3}, {0, 1, 2})));
}

TEST_CASE("a damaged safetensors file is refused with its name and the cause") {
  const auto with = [](const std::string& entries) { return raw_file("{" + entries + "}"); };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is empty"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"},
      {"PK\3\4\0\0\0\0\0\0\0\0"s, "torch.save"},
      {"Entry not found", "it begins \"Entry not found\""},
      {length_field(100'000'001) + "{}", "the limit is 100000000"},
      {length_field(~0ULL) + "{}", "the limit is 100000000"},
      {raw_file("{" + entry_b + "}\0"s), "NUL"},
      {raw_file(" []"), "not a JSON object"},
      {with(entry_b) + "x", "1 bytes follow"},
      {with(entry_b + ","), "not valid JSON"},
      {with(R"("b":3)"), "no \"dtype\""},
      {with(R"("__metadata__":{"step":3})"), "\"step\" is not a string"},
      {with(entry_b + "," + entry("b", "I32", {2}, {0, 8})), "\"b\" twice"},
      {with(entry_b + "," + entry("c", "F32", {1}, {4, 8})), "overlapping"},
      {with(entry("b", "F32", {1}, {4, 8})), "gap"},
      {with(entry("b", "F32", {3}, {0, 8})), "F32[3] does not fit the 8 bytes"},
      {with(entry("b", "F32", {-2}, {0, 8})), "holds -2"},
      {with(entry("b", "F32", {2}, {8, 0})), "not a begin and an end"},
      {with(entry("b", "F31", {2}, {0, 8})), "\"F31\" is unknown"},
      {with(entry("b", "F32", Shape(65, 1), {0, 4})), "the limit is 64"},
      {with(entry("b", "F32", {1LL << 32, 1LL << 32}, {0, 0})), "too many elements"},
      {with(entry("b", "F64", {1LL << 59}, {0, 1LL << 62})), "cut short"},
  };
  for (const auto& bad : cases) {
    check_refused([&] { opened(bad.first); }, {"x.safetensors: ", bad.second});
  }
}

TEST_CASE("a file that is cut anywhere is refused, even after it was opened") {
  const std::string bytes = raw_file("{" + entry_b + "}");
  for (std::size_t size = 1; size < bytes.size(); ++size) {
    check_refused([&] { opened(bytes.substr(0, size)); }, {"cut short"});
  }
  const ScratchFolder folder;
  const SafetensorsReader file(folder.write("x", bytes));
  fs::resize_file(file.path(), bytes.size() - 1);
  check_refused([&] { (void)file.read("b"); }, {"cut short"});
}

TEST_CASE("a tensor that cannot be read is refused by name, and spoils no other") {
  const SafetensorsReader file = opened(raw_file(text('{', entry("q", "F8_E4M3FNUZ", {6}, {0, 6}),
                                                      ',', entry("m", "BOOL", {2}, {6, 8}), '}')));
  CHECK(same_bits(file.read("m"), Tensor({2}, {0, 1}, DType::boolean)));  // Stored as 0 and 0x40.
  check_refused([&] { (void)file.read("q"); }, {"\"q\"", "F8_E4M3FNUZ"});
  check_refused([&] { (void)file.read("x"); }, {R"(no tensor "x"; it holds "m", "q")"});
  check_refused([&] { (void)file.read("m", Slice({3})); }, {"[2]", "[3]"});
}

TEST_CASE("a file counts 4-bit values, and a tensor their pairs") {
  const SafetensorsReader file = opened(raw_file(
      text('{', entry("even", "F4", {2, 4}, {0, 4}), ',', entry("odd", "F4", {4, 1}, {4, 6}), ',',
           entry("scales", "F8_E8M0", {2}, {6, 8}), '}')));
  CHECK(describe(file.read("even")) == "f4e2m1x2[2, 2]");
  CHECK(describe(file.read("scales")) == "f8e8m0[2]");
  check_refused([&] { (void)file.read("odd"); }, {"\"odd\"", "odd length"});

  const ScratchFolder folder;
  write_safetensors(folder / "x", {{"even", file.read("even")}});
  CHECK(contents_of(folder / "x").find(R"("dtype":"F4","shape":[2,4])") != std::string::npos);
  CHECK(same_bits(read_safetensors(folder / "x").at("even"), file.read("even")));
}

TEST_CASE("a mutated safetensors file is refused, or its tensors account for all its data") {
  const std::string header = text('{', entry("a", "I16", {2, 1}, {4, 8}), ',',
                                  entry("b", "F32", {}, {0, 4}), R"(,"__metadata__":{"k":"v"}})");
  std::mt19937 random(2);
  int accepted = 0;
  for (int i = 0; i < 2000; ++i) {
    try {
      const SafetensorsReader file = opened(raw_file(mutated(header, random)));
      std::int64_t bytes = 0;
      for (const std::string& name : file.names()) bytes += file.read(name).byte_count();
      CHECK(bytes == 8);
      ++accepted;
    } catch (const InputError& error) {
      CHECK(std::string_view(error.what()).find("x.safetensors") != std::string_view::npos);
    }
  }
  CHECK(accepted > 10);
}

TEST_CASE("a writer that fails or is dropped leaves the old file, and nothing else") {
  const ScratchFolder folder;
  const fs::path path = folder.write("x", "old");
  SUBCASE("dropped") {
    SafetensorsWriter writer(path);
    writer.add("a", ones({4}));
    check_refused([&] { writer.add("a", ones({4})); }, {"already taken"});
  }
  SUBCASE("out of room") {
    // A limit on the size of files makes writes fail as a full disk does.
    rlimit saved{};
    ::getrlimit(RLIMIT_FSIZE, &saved);
    const rlimit small{1000, saved.rlim_max};
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    std::string messages;
    ::setrlimit(RLIMIT_FSIZE, &small);
    for (const int count : {251, 249}) {  // The first fails in `add`, the second in `commit`.
      try {
        SafetensorsWriter writer(path);
        writer.add("a", ones({count}));
        writer.commit();
      } catch (const Error& error) {
        messages += dynamic_cast<const InputError*>(&error) == nullptr ? error.what() : "";
      }
    }
    ::setrlimit(RLIMIT_FSIZE, &saved);
    std::signal(SIGXFSZ, handler);
    const std::string expected = path.string() + ": cannot be written: File too large";
    CHECK(messages == expected + expected);
  }
  CHECK(folder.names() == Names{"x"});
  CHECK(contents_of(path) == "old");
}

TEST_CASE("what a writer expects, rightly or wrongly, does not change its file") {
  const ScratchFolder folder;
  const std::map<std::string, Tensor> tensors{
      {"a", arange(5, DType::bf16)}, {"b", arange(6, DType::i64)}, {"c", zeros({0, 2})}};
  write_safetensors(folder / "right", tensors);
  CHECK(same_bits(SafetensorsReader(folder / "right").read("a"), tensors.at("a")));
  const TensorType a{DType::bf16, {5}};
  const TensorType b{DType::i64, {6}};
  const TensorType c{DType::f32, {0, 2}};
  for (const TensorTypes& expected :
       std::vector<TensorTypes>{{},
                                {{"b", b}},
                                {{"a", a}, {"b", b}, {"c", c}, {"d", b}},
                                {{"a", b}, {"b", a}, {"c", c}},
                                {{"a", a}, {"b", {DType::f32, {3, 4}}}, {"c", c}}}) {
    SafetensorsWriter writer(folder / "other", {}, expected);
    for (const char* name : {"c", "a", "b"}) writer.add(name, tensors.at(name));
    writer.commit();
    CHECK(contents_of(folder / "other") == contents_of(folder / "right"));
    CHECK(folder.names() == Names{"other", "right"});
  }
}

}  // namespace
}  // namespace goldshard::test
