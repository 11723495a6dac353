#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <goldshard/core/slice.hpp>
#include <goldshard/tensor/tensor.hpp>

#include "io/file.hpp"
#include "io/safetensors_header.hpp"
#include "tensor/source.hpp"

namespace goldshard {

/// An open safetensors file. Copies share it, and any number of threads may read at once.
/// Every failure is an InputError that names the file.
class SafetensorsReader {
 public:
  /// Reads and checks the header only.
  explicit SafetensorsReader(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return file_->path(); }
  [[nodiscard]] const Metadata& metadata() const { return header_->metadata; }
  /// In alphabetical order.
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool contains(const std::string& name) const;

  [[nodiscard]] const Shape& shape(const std::string& name) const;
  /// Throws if the tensor has a type that the format knows and we do not, such as fp6.
  [[nodiscard]] DType dtype(const std::string& name) const;

  [[nodiscard]] Tensor read(const std::string& name) const;
  /// Touches only the bytes of `part`, whose global shape must be the tensor's.
  [[nodiscard]] Tensor read(const std::string& name, const Slice& part) const;
  [[nodiscard]] TensorSource source() const;

 private:
  [[nodiscard]] const StoredTensor& stored(const std::string& name) const;

  std::shared_ptr<const InputFile> file_;
  std::shared_ptr<const SafetensorsHeader> header_;
};

struct TensorType {
  DType dtype;
  Shape shape;
};
using TensorTypes = std::map<std::string, TensorType>;

/// Writes a safetensors file one tensor at a time, and keeps none in memory. Nothing appears at
/// `path` before `commit`, and nothing is left behind without it. The order of `add` calls does not
/// change the file. A full disk is an Error.
class SafetensorsWriter {
 public:
  /// Adds format=pt to `metadata` if it names no format, since transformers asks for one.
  /// If just the `expected` tensors are added, each is written once, in its place. Otherwise
  /// `commit` has to copy them all, and gives the same file.
  explicit SafetensorsWriter(const std::filesystem::path& path, Metadata metadata = {},
                             const TensorTypes& expected = {});

  void add(const std::string& name, const Tensor& tensor);
  void commit();

 private:
  OutputFile file_;
  // Laid out as expected, and followed by whatever was not.
  std::unique_ptr<OutputFile> spool_;
  SafetensorsHeader expected_;
  SafetensorsHeader spooled_;
  std::int64_t end_ = 0;
};

void write_safetensors(const std::filesystem::path& path,
                       const std::map<std::string, Tensor>& tensors, Metadata metadata = {});

}  // namespace goldshard
