# Each file is a program in bin/examples/, and a test that passes if the program exits with 0.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/examples)

goldshard_sources(sources .)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(example_${name} ${source})
  goldshard_configure(example_${name})
  set_target_properties(example_${name} PROPERTIES OUTPUT_NAME ${name})
  target_link_libraries(example_${name} PRIVATE goldshard doctest::doctest)
  # The work is in the library, so optimizing these would only slow the build.
  target_compile_options(example_${name} PRIVATE -O0)
  add_test(NAME examples/${name} COMMAND example_${name})
  set_tests_properties(examples/${name} PROPERTIES LABELS example TIMEOUT 300)
endforeach()
