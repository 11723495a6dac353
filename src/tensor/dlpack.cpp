#include "tensor/dlpack.hpp"

#include <algorithm>
#include <array>

#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

// In the order of `DType`.
constexpr std::array<DlpackType, 17> dlpack_types{{{2, 32},
                                                   {2, 16},
                                                   {4, 16},
                                                   {2, 64},
                                                   {6, 8},
                                                   {0, 8},
                                                   {1, 8},
                                                   {0, 16},
                                                   {1, 16},
                                                   {0, 32},
                                                   {1, 32},
                                                   {0, 64},
                                                   {1, 64},
                                                   {10, 8},
                                                   {12, 8},
                                                   {14, 8},
                                                   {17, 4, 2}}};

}  // namespace

DType from_dlpack(DlpackType type) {
  const auto* found = std::find(dlpack_types.begin(), dlpack_types.end(), type);
  if (found != dlpack_types.end()) return static_cast<DType>(found - dlpack_types.begin());
  refuse("DLPack's type code ", type.code, " with ", type.lanes, " lanes of ", type.bits,
         " bits is not a dtype of goldshard's");
}

DlpackType to_dlpack(DType dtype) {
  return dlpack_types.at(static_cast<std::size_t>(dtype));
}

Tensor copy_strided(const void* first, DType dtype, Shape shape, Shape strides) {
  Strided view{{std::shared_ptr<void>(), static_cast<const std::byte*>(first)},
               dtype,
               std::move(shape),
               std::move(strides)};
  return clone(std::move(view).into_tensor());
}

}  // namespace goldshard
