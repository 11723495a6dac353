# A project of its own, which uses goldshard as docs/getting-started.md describes.
# scripts/test-package builds it outside the checkout.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(GOLDSHARD_URL)
  include(FetchContent)
  FetchContent_Declare(goldshard GIT_REPOSITORY ${GOLDSHARD_URL} GIT_TAG main)
  FetchContent_MakeAvailable(goldshard)
else()
  find_package(goldshard 0.1 REQUIRED)  # A later release answers a request for an earlier one.
endif()

add_executable(my_test my_test.cpp)
target_link_libraries(my_test PRIVATE goldshard::goldshard)

enable_testing()
add_test(NAME sharded_equals_dense COMMAND my_test)
