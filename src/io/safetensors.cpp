#include "io/safetensors.hpp"

#include <algorithm>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

void copy_bytes(const InputFile& from, Range bytes, OutputFile& to) {
  constexpr std::int64_t chunk = 1 << 20;
  for (std::int64_t at = bytes.begin; at < bytes.end; at += chunk) {
    const std::string piece = from.read(at, std::min(chunk, bytes.end - at));
    to.append(piece.data(), std::ssize(piece));
  }
}

}  // namespace

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path)
    : file_(std::make_shared<InputFile>(path)),
      header_(std::make_shared<SafetensorsHeader>(read_header(*file_))) {}

std::vector<std::string> SafetensorsReader::names() const {
  std::vector<std::string> result;
  result.reserve(header_->tensors.size());
  for (const auto& [name, tensor] : header_->tensors) result.push_back(name);
  return result;
}

bool SafetensorsReader::contains(const std::string& name) const {
  return header_->tensors.contains(name);
}

const StoredTensor& SafetensorsReader::stored(const std::string& name) const {
  if (contains(name)) return header_->tensors.at(name);
  refuse_absent(path().string(), name, names());
}

TensorSource SafetensorsReader::source() const {
  TensorSource all{
      path().string(), {}, [file = *this](const std::string& name) { return file.read(name); }};
  for (const auto& [name, tensor] : header_->tensors) all.shapes[name] = tensor.shape;
  return all;
}

const Shape& SafetensorsReader::shape(const std::string& name) const {
  return stored(name).shape;
}

DType SafetensorsReader::dtype(const std::string& name) const {
  const StoredType& type = stored(name).type;
  if (!type.dtype) {
    refuse(path().string(), ": tensor ", excerpt(name), " is stored as ", type.name,
           ", which is not supported; convert it to F32, F16 or BF16");
  }
  return *type.dtype;
}

Tensor SafetensorsReader::read(const std::string& name) const {
  return read(name, Slice(shape(name)));
}

Tensor SafetensorsReader::read(const std::string& name, const Slice& part) const {
  if (part.global_shape() != shape(name)) {
    refuse(path().string(), ": tensor ", excerpt(name), " has shape ", shape(name), ", where ",
           part.global_shape(), " is needed");
  }
  const std::int64_t start = header_->data_start + stored(name).bytes.begin;
  const std::int64_t width = size_of(dtype(name));
  const auto result = allocate<std::uint8_t>(part.local_shape(), dtype(name));
  for_each_run(part, [&](const Run& run) {
    file_->read(start + run.global * width, result.data + run.local * width, run.size * width);
  });
  if (dtype(name) == DType::boolean) {  // A C++ bool must be 0 or 1, whatever the file holds.
    std::replace_if(
        result.data, result.data + result.tensor.numel(), [](auto byte) { return byte > 1; }, 1);
  }
  return result.tensor;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, Metadata metadata)
    : file_(path), spool_(file_.spool()), spooled_{.metadata = std::move(metadata)} {
  spooled_.metadata.emplace("format", "pt");
}

void SafetensorsWriter::add(const std::string& name, const Tensor& tensor) {
  if (name == "__metadata__" || spooled_.tensors.contains(name)) {
    refuse("SafetensorsWriter: the name ", excerpt(name), " is already taken");
  }
  const Buffer buffer = tensor.buffer();
  const Range bytes{spool_->size(), spool_->size() + buffer.size};
  spool_->append(buffer.data.get(), buffer.size);
  spooled_.tensors.emplace(name, StoredTensor{stored_type(tensor.dtype()), tensor.shape(), bytes});
}

void SafetensorsWriter::commit() {
  // Widest elements first, which aligns every tensor for readers that map the file.
  SafetensorsHeader header = spooled_;
  std::vector<Range> sources;
  std::int64_t filled = 0;
  for (const int bits : {64, 32, 16, 8, 4}) {
    for (auto& [name, tensor] : header.tensors) {
      if (tensor.type.bits != bits) continue;
      sources.push_back(tensor.bytes);
      tensor.bytes = {filled, filled + tensor.bytes.size()};
      filled = tensor.bytes.end;
    }
  }
  const std::string encoded = encode_header(header);
  file_.append(encoded.data(), std::ssize(encoded));
  const InputFile spool(spool_->temporary_path());
  for (const Range bytes : sources) copy_bytes(spool, bytes, file_);
  spool_->discard();
  file_.commit();
}

}  // namespace goldshard
