# Only scripts/fuzz links this; other builds compile it, so that it keeps up with the readers.
add_library(fuzz_targets OBJECT readers.cpp)
goldshard_configure(fuzz_targets)
target_include_directories(fuzz_targets PRIVATE ..)
target_link_libraries(fuzz_targets PUBLIC goldshard_tools)

if(GOLDSHARD_SANITIZE MATCHES fuzzer)
  add_executable(fuzz_readers ../support/files.cpp)
  goldshard_configure(fuzz_readers)
  target_include_directories(fuzz_readers PRIVATE ..)
  target_compile_definitions(fuzz_readers PRIVATE DOCTEST_CONFIG_DISABLE)
  target_compile_options(fuzz_readers PRIVATE -Wno-unused-variable)  # What only a CHECK used.
  target_link_libraries(fuzz_readers PRIVATE fuzz_targets doctest::doctest -fsanitize=fuzzer)
endif()
