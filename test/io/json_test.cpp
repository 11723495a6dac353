#include "io/json.hpp"

#include <doctest/doctest.h>

#include "support/files.hpp"

namespace goldshard::test {
namespace {

using namespace std::string_literals;

TEST_CASE("parse_json builds what the library's own parser does") {
  const char* document = R"({"a": [1, -2, 3.5, [], {}, [[null]]], "b": {"a": true, "": "\u00e9"}})";
  CHECK(parse_json(document, "x").dump() == Json::parse(document).dump());
}

TEST_CASE("a repeated JSON key is refused only if its values differ") {
  CHECK(parse_json(R"({"a": [1], "a": [1]})", "x").dump() == R"({"a":[1]})");
  check_refused([] { (void)parse_json(R"({"a": 1, "a": 2})", "x"); }, {"x: ", "\"a\" twice"});
}

TEST_CASE("bad JSON is refused with its place") {
  check_refused([] { (void)parse_json("{\n\"a\": 1,\n}", "x"); }, {"x: ", "line 3"});
  check_refused([] { (void)parse_json("{}\0{}"s, "x"); }, {"NUL"});
  check_refused([] { (void)parse_json(" \n", "x"); }, {"empty"});
  check_refused([] { (void)parse_json("[1e999]", "x"); }, {"1e999"});
}

TEST_CASE("JSON is read up to the limits, and refused past them") {
  CHECK(parse_json(std::string(64, '[') + std::string(64, ']'), "x").is_array());
  check_refused([] { (void)parse_json(std::string(65, '['), "x"); }, {"limit of 64 levels"});
  std::string zeros = "0,";
  while (std::ssize(zeros) < 2 * max_json_values) zeros += zeros;
  check_refused([&] { (void)parse_json("[" + zeros + "0]", "x"); }, {"limit of 4194304"});
  CHECK(check_json_limits("[" + zeros.substr(4) + "0]", "x") == 0);
  // The limits come before any parsing, which would stop at the question mark.
  check_refused([&] { (void)parse_json("?[" + zeros.substr(2) + "0]", "x"); }, {"of 4194304"});
}

TEST_CASE("what is inside a JSON string counts toward no limit") {
  const std::string brackets(65, '[');
  CHECK(parse_json(R"(["\\", "\")" + brackets + "\"]", "x")[1] == '"' + brackets);
}

TEST_CASE("Python's NaN and Infinity are tagged, outside strings") {
  CHECK(with_tagged_floats(R"({"NaN": [NaN,-Infinity], "\" Infinity": Infinity})") ==
        R"({"NaN": [{"__float__": "NaN"},{"__float__": "-Infinity"}], )"
        R"("\" Infinity": {"__float__": "Infinity"}})");
}

TEST_CASE("as_integer takes whole numbers that fit, and nothing else") {
  CHECK(as_integer(-3) == -3);
  CHECK(as_integer(3.0) == 3);
  for (const Json& value :
       parse_json(R"([3.5, 1e300, 9223372036854775808, "3", true, null])", "x")) {
    CHECK_FALSE(as_integer(value).has_value());
  }
}

}  // namespace
}  // namespace goldshard::test
