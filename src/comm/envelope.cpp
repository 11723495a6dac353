// A header is a row of 64-bit numbers and of texts, each after its length: the envelope's fields,
// and then the tensor's dtype and sizes, if there is one.

#include "comm/envelope.hpp"

#include <array>
#include <cstring>

#include <goldshard/core/error.hpp>

#include "tensor/strided.hpp"

namespace goldshard {
namespace {

constexpr std::size_t number_size = sizeof(std::uint64_t);
constexpr std::array text_fields{&Envelope::group_name,    &Envelope::name,
                                 &Envelope::arguments,     &Envelope::wanted_tag,
                                 &Envelope::wanted_tensor, &Envelope::line};

[[noreturn]] void damaged() {
  throw CommError("a message arrived damaged; check that all ranks run the same build");
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] std::size_t numbers_left() const { return rest_.size() / number_size; }

  std::uint64_t number() {
    std::uint64_t value = 0;
    std::memcpy(&value, bytes(number_size).data(), number_size);
    return value;
  }

  Envelope envelope() {
    Envelope result{.group_id = number()};
    for (const auto field : text_fields) result.*field = bytes(number());
    return result;
  }

 private:
  std::string_view bytes(std::size_t count) {
    if (count > rest_.size()) damaged();
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace

Message pack(int peer, const Envelope& envelope, const Tensor* x) {
  std::size_t size = number_size * (x != nullptr ? 2 + x->shape().size() : 1);
  for (const auto field : text_fields) size += number_size + (envelope.*field).size();
  Message message{.peer = peer, .header = std::string(size, '\0')};

  char* out = message.header.data();
  const auto put = [&](std::uint64_t number) {
    std::memcpy(out, &number, number_size);
    out += number_size;
  };
  put(envelope.group_id);
  for (const auto field : text_fields) {
    put((envelope.*field).size());
    out += (envelope.*field).copy(out, std::string_view::npos);
  }
  if (x == nullptr) return message;
  put(static_cast<std::uint64_t>(x->dtype()));
  for (const std::int64_t length : x->shape()) put(length);
  message.payload = x->buffer();
  return message;
}

Envelope envelope_of(const Message& message) {
  return Reader(message.header).envelope();
}

Tensor tensor_of(const Message& message) {
  Reader reader(message.header);
  reader.envelope();
  if (reader.numbers_left() == 0) return {};
  const std::uint64_t code = reader.number();
  if (code > static_cast<std::uint64_t>(DType::f4e2m1x2)) damaged();
  const auto dtype = static_cast<DType>(code);
  Shape shape(reader.numbers_left());
  for (std::int64_t& length : shape) length = static_cast<std::int64_t>(reader.number());
  if (numel(shape) * size_of(dtype) != message.payload.size) damaged();
  if (message.payload.size == 0) return uninitialized(shape, dtype);
  return Tensor::from_buffer(std::move(shape), dtype, message.payload);
}

}  // namespace goldshard
