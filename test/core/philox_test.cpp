#include "core/philox.hpp"

#include <doctest/doctest.h>

namespace goldshard::test {
namespace {

TEST_CASE("Philox4x32-10 and FNV-1a give their published values") {
  CHECK(philox({0, 0, 0, 0}, 0) == PhiloxWords{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0x299f31d0a4093822) ==
        PhiloxWords{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
  CHECK(hash_name("foobar") == 0x85944171f73967e8);
}

}  // namespace
}  // namespace goldshard::test
