# The C header, from C and from CUDA.
enable_language(C)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)

function(goldshard_add_c_test name source)
  add_executable(test_c_${name} ${source})
  target_link_libraries(test_c_${name} PRIVATE goldshard)
  set_target_properties(test_c_${name} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  target_compile_options(test_c_${name} PRIVATE -Wall -Wextra -Wpedantic
                         $<$<BOOL:${GOLDSHARD_WERROR}>:-Werror>)
  add_test(NAME c/${name} COMMAND test_c_${name})
  set_tests_properties(c/${name} PROPERTIES LABELS judge)
endfunction()

function(goldshard_skip_c_test name reason)
  add_test(NAME c/${name} COMMAND ${CMAKE_COMMAND} -E echo "Skipped: ${reason}")
  set_tests_properties(c/${name} PROPERTIES LABELS judge SKIP_REGULAR_EXPRESSION Skipped)
endfunction()

goldshard_add_c_test(interface interface_test.c)
if(DLPACK_INCLUDE_DIR)
  goldshard_add_c_test(dlpack interface_test.c)
  target_compile_definitions(test_c_dlpack PRIVATE WITH_DLPACK)
  target_include_directories(test_c_dlpack SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
else()
  goldshard_skip_c_test(dlpack "dlpack/dlpack.h was not found")
endif()

# nvcc links it, so that the project needs no CUDA language. It could not link a sanitizer.
if(NOT GOLDSHARD_SANITIZE)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER AND NOT GOLDSHARD_SANITIZE)
  set(program ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/test_c_cuda)
  add_custom_command(OUTPUT ${program} DEPENDS cuda_test.cu goldshard
    COMMAND ${CMAKE_CUDA_COMPILER} -std=c++17 -I${PROJECT_SOURCE_DIR}/include
            ${CMAKE_CURRENT_SOURCE_DIR}/cuda_test.cu $<TARGET_FILE:goldshard>
            -Wno-deprecated-gpu-targets -o ${program})
  add_custom_target(test_c_cuda_program ALL DEPENDS ${program})
  add_test(NAME c/cuda_host COMMAND ${program} host)
  add_test(NAME c/cuda_gpu COMMAND ${program} gpu)
  set_tests_properties(c/cuda_host c/cuda_gpu PROPERTIES LABELS judge SKIP_RETURN_CODE 77)
else()
  goldshard_skip_c_test(cuda "it needs nvcc, and no sanitizer")
endif()
