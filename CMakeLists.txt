cmake_minimum_required(VERSION 3.22)
project(goldshard VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "A CPU reference for distributed training: any split gives the dense run's bits")

set(GOLDSHARD_ARCH native CACHE STRING "Instruction set, as -march takes it; empty for the default")
option(GOLDSHARD_TOOLS "Build the file readers, the models and the program" ${PROJECT_IS_TOP_LEVEL})
option(GOLDSHARD_WERROR "Treat warnings as errors" OFF)
set(GOLDSHARD_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_TESTING "Build the tests, examples and benchmarks" ON)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
endif()
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/options.cmake)
include(cmake/dependencies.cmake)
add_subdirectory(src)
add_subdirectory(src/backends)

if(PROJECT_IS_TOP_LEVEL AND BUILD_TESTING)
  enable_testing()
  add_subdirectory(test)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
