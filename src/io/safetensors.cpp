#include "io/safetensors.hpp"

#include <algorithm>
#include <utility>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

void copy_bytes(const InputFile& from, Range bytes, OutputFile& to, std::int64_t offset) {
  constexpr std::int64_t chunk = 1 << 20;
  for (std::int64_t done = 0; done < bytes.size(); done += chunk) {
    const std::string piece = from.read(bytes.begin + done, std::min(chunk, bytes.size() - done));
    to.write(offset + done, piece.data(), std::ssize(piece));
  }
}

// Widest elements first, which aligns every tensor for readers that map the file. Returns the size
// of the data.
std::int64_t lay_out(SafetensorsHeader& header) {
  std::int64_t filled = 0;
  for (const int bits : {64, 32, 16, 8, 4}) {
    for (auto& [name, tensor] : header.tensors) {
      if (tensor.type.bits != bits) continue;
      tensor.bytes = {filled, filled + tensor.bytes.size()};
      filled = tensor.bytes.end;
    }
  }
  header.data_start = std::ssize(encode_header(header));
  return filled;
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

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, Metadata metadata,
                                     const TensorTypes& expected)
    : file_(path), spool_(file_.spool()), spooled_{.metadata = std::move(metadata)} {
  spooled_.metadata.emplace("format", "pt");
  expected_ = spooled_;
  for (const auto& [name, type] : expected) {
    const Range bytes{0, numel(type.shape) * size_of(type.dtype)};
    expected_.tensors.emplace(name, StoredTensor{stored_type(type.dtype), type.shape, bytes});
  }
  end_ = lay_out(expected_);
  end_ += expected_.data_start;
}

void SafetensorsWriter::add(const std::string& name, const Tensor& tensor) {
  if (name == "__metadata__" || spooled_.tensors.contains(name)) {
    refuse("SafetensorsWriter: the name ", excerpt(name), " is already taken");
  }
  const Buffer buffer = tensor.buffer();
  const auto place = expected_.tensors.find(name);
  const bool fits = place != expected_.tensors.end() && place->second.bytes.size() == buffer.size;
  const std::int64_t at = fits ? expected_.data_start + place->second.bytes.begin
                               : std::exchange(end_, end_ + buffer.size);
  spool_->write(at, buffer.data.get(), buffer.size);
  spooled_.tensors.emplace(
      name, StoredTensor{stored_type(tensor.dtype()), tensor.shape(), {at, at + buffer.size}});
}

void SafetensorsWriter::commit() {
  SafetensorsHeader header = spooled_;
  lay_out(header);
  const std::string encoded = encode_header(header);
  const bool is_in_place = encoded == encode_header(expected_);
  OutputFile& file = is_in_place ? *spool_ : file_;
  file.write(0, encoded.data(), header.data_start);
  if (!is_in_place) {
    const InputFile spool(spool_->temporary_path());
    for (const auto& [name, tensor] : header.tensors)
      copy_bytes(spool, spooled_.tensors[name].bytes, file, header.data_start + tensor.bytes.begin);
    spool_->discard();
  }
  file.commit();
  file_.discard();
}

void write_safetensors(const std::filesystem::path& path,
                       const std::map<std::string, Tensor>& tensors, Metadata metadata) {
  TensorTypes types;
  for (const auto& [name, x] : tensors) types[name] = {x.dtype(), x.shape()};
  SafetensorsWriter file(path, std::move(metadata), types);
  for (const auto& [name, x] : tensors) file.add(name, x);
  file.commit();
}

}  // namespace goldshard
