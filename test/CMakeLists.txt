goldshard_sources(sources support)
add_library(test_support STATIC ${sources})
goldshard_configure(test_support)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC goldshard doctest::doctest)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
# The work is in the library, so optimizing the tests would only slow the build.
target_compile_options(test_support PUBLIC -O0)

# One program for each folder, and one ctest test for each of its *_test.cpp files.
# Tests run in this folder, so they find their files under fixtures/.
function(goldshard_add_tests folder)
  cmake_parse_arguments(arg "" LABEL "LINK;ENVIRONMENT" ${ARGN})
  goldshard_sources(sources ${folder})
  if(NOT sources)
    return()
  endif()
  add_executable(test_${folder} ${sources})
  goldshard_configure(test_${folder})
  target_link_libraries(test_${folder} PRIVATE test_support ${arg_LINK})
  if(NOT arg_LABEL)
    set(arg_LABEL ${folder})
  endif()
  list(FILTER sources INCLUDE REGEX "_test\\.cpp$")
  foreach(source ${sources})
    get_filename_component(stem ${source} NAME_WE)
    string(REGEX REPLACE "_test$" "" name ${folder}/${stem})
    add_test(NAME ${name} COMMAND test_${folder} --source-file=*/${stem}.cpp
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(${name} PROPERTIES LABELS ${arg_LABEL} TIMEOUT 900
                         ENVIRONMENT "${arg_ENVIRONMENT}"
                         FAIL_REGULAR_EXPRESSION "test cases: +0 ")
  endforeach()
endfunction()

foreach(layer core tensor autodiff nn comm mesh parallel optim testing judge)
  goldshard_add_tests(${layer})
endforeach()
goldshard_add_tests(interop LINK Eigen3::Eigen)
goldshard_add_tests(scenarios LABEL scenario)
add_subdirectory(backends)
add_subdirectory(project)

if(GOLDSHARD_TOOLS)
  foreach(layer io model train golden compare)
    goldshard_add_tests(${layer} LINK goldshard_tools)
  endforeach()
  goldshard_add_tests(cli LINK goldshard_tools
                      ENVIRONMENT GOLDSHARD_PROGRAM=$<TARGET_FILE:goldshard_cli>)
  add_dependencies(test_cli goldshard_cli)
  add_subdirectory(docs)
  add_subdirectory(fuzz)
endif()
