#include "io/tokens.hpp"

#include <doctest/doctest.h>
#include <goldshard/testing/same_bits.hpp>

#include "core/text.hpp"
#include "io/safetensors.hpp"
#include "support/files.hpp"

namespace goldshard::test {
namespace {

Tensor two_rows(const std::vector<double>& values, DType dtype = DType::i64) {
  return {{2, 3}, values, dtype};
}

const std::vector<double> sample{1, 20, 3, 0, 5, 600};

TokenBatch from_text(const std::string& contents) {
  return read_tokens(ScratchFolder().write("ids.dat", contents));
}

TokenBatch from_tensors(const std::map<std::string, Tensor>& tensors) {
  const ScratchFolder folder;
  write_safetensors(folder / "ids.dat", tensors);
  return read_tokens(folder / "ids.dat");
}

// As numpy.save writes it. `type` is such as "<i2".
std::string npy(const std::string& type, const std::string& rest, const std::vector<int>& values,
                char version = 1) {
  std::string header = text("{'descr': '", type, "', 'fortran_order': ", rest, ", }   \n");
  std::string bytes = text("\x93NUMPY", version, '\0', static_cast<char>(header.size()),
                           std::string(version == 1 ? 1 : 3, '\0'), header);
  const int width = type.back() - '0';
  for (const std::int64_t value : values) {
    for (int i = 0; i < width; ++i) {
      bytes += static_cast<char>(value >> 8 * (type[0] == '>' ? width - 1 - i : i));
    }
  }
  return bytes;
}

TEST_CASE("a .npy is read in any width, byte order and order of axes") {
  for (const std::string type : {"<i8", ">i8", "<u8", "<i4", ">u4", ">i2", "<u2"}) {
    CAPTURE(type);
    for (const std::string& file : {npy(type, "False, 'shape': (2, 3)", {1, 20, 3, 0, 5, 600}),
                                    npy(type, "True, 'shape': (2, 3)", {1, 0, 20, 5, 3, 600}, 2)}) {
      CHECK(same_bits(from_text(file).input_ids, two_rows(sample)));
    }
  }
  CHECK(same_bits(from_text(npy("|u1", "False, 'shape': (2,)", {7, 200})).input_ids,
                  Tensor({1, 2}, {7, 200}, DType::i64)));
}

TEST_CASE("a .npy that is not one batch of ids is refused") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {npy("|i1", "False, 'shape': (2,)", {7, -3}), "input_ids[0, 1] is -3"},
      {npy("<f4", "False, 'shape': (2,)", {0, 0}), "store the ids as integers"},
      {npy("<U1", "False, 'shape': (1,)", {0}), "\"<U1\""},
      {npy("<i4", "False, 'shape': (1, 1, 1)", {0}), "not [batch, seq]"},
      {npy("<i4", "False, 'shape': (0, 2)", {}), "no token ids"},
      {npy("<i4", "False, 'shape': (2,)", {1}), "has 4 bytes of data"},
      {npy("<i4", "False, 'shape': (2,)", {1, 2, 3}), "has 12 bytes of data"},
      {npy("<i4", "False, 'shape': (4294967296, 4294967296)", {}), "limit of 4194304"},
      {npy("<i4", "False", {}), "shape is null"},
      {npy("<i4", "False", {}).substr(0, 20), "cut short"}};
  for (const auto& bad : cases) {
    check_refused([&] { from_text(bad.first); }, {"ids.dat: ", bad.second});
  }
}

TEST_CASE("a mask may be booleans, and one row of positions stands for all") {
  const Tensor labels = two_rows({1, 20, 3, 0, 5, -100});
  CHECK(same_bits(from_text(R"({"input_ids": [[1, 20, 3], [0, 5, 600]], "position_ids": [[0, 1, 2]],
                    "attention_mask": [[true, true, true], [true, true, false]]})")
                      .labels,
                  labels));
  const Tensor ids = two_rows(sample);
  const TokenBatch batch = from_tensors({{"input_ids", ids},
                                         {"position_ids", arange(3)},
                                         {"token_type_ids", zeros({1, 3}, DType::u8)}});
  CHECK(same_bits(batch.labels, ids));
}

TEST_CASE("token ids read the same however they were saved") {
  for (const std::string contents : {
           "1 20 3\n0 5 600\n",
           "\ufeff1,20,3\r\n0,5,600\r\n",
           "1\t20\t3\r0\t5\t600",
           "\n  1   20 3  \n\n \t\n0 5 600\n\n",
           "1; 20; 3;\n;;;\n0; 5; 600;",
           "\"1\", \"20\", \"3\",,\n0 ,5 ,600,,",
           "# two rows\n1 20 3 # the first\n0 5 600",
           "1.0 2.000000000000000000e+01 3.0\n0.0 5.0 6e2",
           "[[1, 20, 3], [0, 5, 600]]",
           "\ufeff\r\n[\r\n[1, 20, 3],\r\n[0, 5, 600.0]\r\n]\r\n",
           "[1, 20, 3]\n\n[0, 5, 600]\n",
           R"({"input_ids": [[1, 20, 3], [0, 5, 600]], "labels": null, "text": "a"})",
           R"([{"input_ids": [1, 20, 3]}, {"input_ids": [0, 5, 600]}])",
           "{\"input_ids\": [1, 20, 3]}\n{\"input_ids\": [0, 5, 600]}",
       }) {
    CAPTURE(contents);
    const TokenBatch batch = from_text(contents);
    CHECK(same_bits(batch.input_ids, two_rows(sample)));
    CHECK(same_bits(batch.labels, two_rows(sample)));
  }
  for (const DType dtype : {DType::i64, DType::i32, DType::u16, DType::u64}) {
    const TokenBatch batch =
        from_tensors({{"input_ids", two_rows(sample, dtype)}, {"x", ones({})}});
    CHECK(same_bits(batch.labels, two_rows(sample)));
  }
}

TEST_CASE("a flat list of ids is one row") {
  const Tensor row({1, 3}, {0, 1, 2}, DType::i64);
  CHECK(same_bits(from_text("[0, 1, 2]").input_ids, row));
  CHECK(same_bits(from_tensors({{"input_ids", arange(3)}}).input_ids, row));
}

TEST_CASE("labels stay unshifted, and padding is ignored unless it is given a label") {
  std::map<std::string, Tensor> tensors{{"input_ids", two_rows(sample)}};
  for (const DType dtype : {DType::i64, DType::boolean, DType::f32}) {
    tensors["attention_mask"] = two_rows({1, 1, 1, 1, 1, 0}, dtype);
    CHECK(same_bits(from_tensors(tensors).labels, two_rows({1, 20, 3, 0, 5, -100})));
  }
  tensors["labels"] = two_rows({-100, 7, 8, 9, 10, 11});
  tensors["position_ids"] = two_rows({0, 1, 2, 0, 1, 1});
  CHECK(same_bits(from_tensors(tensors).labels, two_rows({-100, 7, 8, 9, 10, 11})));
  CHECK(same_bits(from_tensors(tensors).input_ids, two_rows(sample)));
}

TEST_CASE("shift_labels take the place of labels") {
  const TokenBatch batch = from_tensors({{"input_ids", two_rows(sample)},
                                         {"labels", two_rows(sample)},
                                         {"shift_labels", two_rows({-100, 7, -100, 8, 9, -100})}});
  CHECK(same_bits(batch.labels, two_rows({-100, -100, 7, -100, 8, 9})));
  check_refused([] { from_text(R"({"input_ids": [1, 2], "shift_labels": [2, 3]})"); },
                {"shift_labels[0, 1] is 3", "last position"});
}

TEST_CASE("a name that is meant to change the run is refused, and a harmless one is ignored") {
  const auto as_json = [](const std::string& name) {
    return from_text(
        text("{\"input_ids\": [1, 2]}\n{\"input_ids\": [3, 4], \"", name, "\": [0, 1]}"));
  };
  const auto as_tensors = [](const std::string& name) {
    return from_tensors({{"input_ids", arange(2)}, {name, arange(2)}});
  };
  for (const char* name : {"loss_mask", "completion_mask", "assistant_masks", "seq_idx", "label",
                           "Labels", "attn_mask", "cu_seq_lens_q", "positions", "segment_ids"}) {
    check_refused([&] { as_json(name); }, {"line 2", text('"', name, "\" is not read")});
    check_refused([&] { as_tensors(name); }, {text('"', name, "\" is not read")});
  }
  for (const char* name : {"special_tokens_mask", "offset_mapping", "length", "loss",
                           "overflow_to_sample_mapping", "drop.dropout_mask"}) {
    CHECK(as_json(name).labels.numel() == 4);
    CHECK(as_tensors(name).labels.numel() == 2);
  }
}

TEST_CASE("a header of column numbers is not taken for a row of ids") {
  check_refused([] { from_text("0,1,2\n7,7,1\n"); }, {"header=False"});
  CHECK(from_text("0 1 2\n7 7 1\n").input_ids.numel() == 6);
  CHECK(from_text("0,1,2\n3,4,5\n").input_ids.numel() == 6);
  CHECK(from_text("0,1,2\n").input_ids.numel() == 3);
}

TEST_CASE("a mask and positions are kept unless they change nothing") {
  const auto extras = [](const std::string& fields) {
    std::string names;
    for (const auto& [name, value] :
         from_text(R"({"input_ids": [4, 5, 6], )" + fields + "}").extras())
      names += name + " ";
    return names;
  };
  CHECK(extras(R"("attention_mask": [1, 1, 1], "position_ids": [0, 1, 2])").empty());
  CHECK(extras(R"("attention_mask": [0, 1, 0])") == "attention_mask ");
  CHECK(extras(R"("position_ids": [0, 1, 0])") == "position_ids ");
  // The mask says that this is one document.
  CHECK(extras(R"("attention_mask": [1, 1, 1], "position_ids": [0, 1, 0])") ==
        "attention_mask position_ids ");
  CHECK(same_bits(from_text(R"({"input_ids": [4, 5, 6], "attention_mask": [0, 1, 0]})").labels,
                  Tensor({1, 3}, {-100, 5, -100}, DType::i64)));
}

TEST_CASE("token text that is ambiguous or unsupported is refused with its place") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "no token ids"},
      {"[[]]", "no token ids"},
      {"[]\n[]\n", "line 1: input_ids, row 0 holds no token ids"},
      {"[1 2]\n[3 4]\n", "line 1: is not valid JSON"},
      {"1 2 3\r\n\r\n4 5\r\n", "line 3 has length 2"},
      {"[[1, 2], [3]]", "ragged"},
      {"a,b\n1,2", R"(line 1, field 1: "a" is not a token id)"},
      {"#N/A,2\n3,4", "\"#N/A\""},
      {"1,,3", "field 2"},
      {",1,2", "field 1"},
      {"1,024 2,048", "\"024 2\""},
      {"5.000 1", "\"5.000\""},
      {"1 2.5", "\"2.5\""},
      {"1 nan", "\"nan\""},
      {"1 99999999999999999999", "field 2"},
      {"1 2\n3 -1", "input_ids[1, 1] is -1"},
      {"[[1, \"2\"]]", "holds \"2\""},
      {"[[[1]]]", "holds [1]"},
      {"[[1, 2], [3, 4]", "not valid JSON"},
      {"[1]\n[2", "line 2"},
      {R"({"tokens": [1]})", "without \"input_ids\""},
      {R"({"input_ids": [1, 2], "labels": [1]})", "labels has shape [1, 1]"},
      {R"({"input_ids": [1, 2], "labels": [1, -1]})", "labels[0, 1] is -1"},
      {R"({"input_ids": [1, 2], "attention_mask": [2, 1]})", "only 0 and 1"},
      {R"({"input_ids": [1, 2], "position_ids": [0, -1]})", "position_ids[0, 1]"},
      {R"({"input_ids": [1, 2], "token_type_ids": [0, 1]})", "token_type_ids[0, 1]"},
      {R"({"input_ids": [[1, 2], [3, 4]], "position_ids": [0, -2]})", "position_ids[0, 1]"},
      {R"({"input_ids": [[1, 2], [3, 4]], "attention_mask": [1, 1]})", "has shape [1, 2]"},
      {"[true, false]", "holds true"},
      {"tensor([[1, 2],\n        [3, 4]])", "ids.tolist()"},
      {"{'input_ids': array([1, 2])}", "ids.tolist()"},
      {"\x93NUMPY\1", "NumPy"},
  };
  for (const auto& bad : cases) {
    check_refused([&] { from_text(bad.first); }, {"ids.dat: ", bad.second});
  }
}

TEST_CASE("token text past the limits is refused") {
  const auto repeated = [](std::string piece, int doublings) {
    while (doublings-- > 0) piece += piece;
    return piece;
  };
  check_refused([&] { from_text(repeated("1 ", 22) + "1"); }, {"limit of 4194304 tokens"});
  check_refused([&] { from_text(repeated("[1]\n", 21) + "[1]"); }, {"4194304 JSON values"});
  const ScratchFolder folder;
  std::filesystem::resize_file(folder.write("ids", "1 2 3 4 5"), (64 << 20) + 1);
  check_refused([&] { (void)read_tokens(folder / "ids"); }, {"ids: ", "67108864"});
}

TEST_CASE("token tensors of the wrong kind are refused by name") {
  const std::vector<std::pair<Tensor, std::string>> cases{
      {ones({2, 3}), "input_ids is f32"},
      {ones({1, 2, 3}, DType::i64), "not [batch, seq]"},
      {ones({0, 3}, DType::i64), "no token ids"},
      {full({2}, 0x1p63, DType::u64), "out of range"},
      {ones({1025, 4096}, DType::u8), "limit of 4194304 tokens"}};
  for (const auto& bad : cases) {
    check_refused([&] { from_tensors({{"input_ids", bad.first}}); }, {"ids.dat: ", bad.second});
  }
  check_refused([] { from_tensors({{"ids", arange(3)}}); }, {"no tensor \"input_ids\"", "\"ids\""});
}

TEST_CASE("random batches survive any mix of separators and line ends") {
  std::mt19937 random(1);
  const auto pick = [&](const std::vector<std::string>& from) {
    return from[random() % from.size()];
  };
  for (int trial = 0; trial < 200; ++trial) {
    const Shape shape{1 + trial % 5, 1 + trial % 7};
    const std::string separator = pick({" ", "  ", "\t", ",", ", ", " ;"});
    std::string contents = pick({"", "\ufeff", "\n"});
    std::vector<std::int64_t> ids;
    while (std::ssize(ids) < numel(shape)) {
      ids.push_back(static_cast<std::int64_t>(random() % 200000));
      const bool ends_row = ids.size() % shape[1] == 0;
      contents += text(ids.back(), ends_row ? pick({"\n", "\r\n", "\r", " \n\n"}) : separator);
    }
    CHECK(same_bits(from_text(contents).input_ids, Tensor::from_vector(shape, ids)));
  }
}

TEST_CASE("a mutated token file is refused, or gives a usable batch") {
  std::mt19937 random(2);
  for (const std::string& clean : std::vector<std::string>{
           "1,20,3\n0,5,600\n", R"({"input_ids":[[1,2]],"attention_mask":[[1,0]]})",
           npy("<u4", "True, 'shape': (4, 8)", std::vector<int>(32, 7))}) {
    int accepted = 0;
    for (int trial = 0; trial < 1000; ++trial) {
      try {
        const TokenBatch batch = from_text(mutated(clean, random));
        CHECK(batch.labels.shape() == batch.input_ids.shape());
        for (const double id : batch.input_ids.to_vector()) CHECK(id >= 0);
        ++accepted;
      } catch (const InputError& error) {
        CHECK(std::string_view(error.what()).find("ids.dat") != std::string_view::npos);
      }
    }
    CHECK(accepted > 10);
  }
}

}  // namespace
}  // namespace goldshard::test
