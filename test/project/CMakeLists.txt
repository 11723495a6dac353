# Tests of the tree itself.
function(goldshard_add_script_test name script)
  add_test(NAME project/${name} COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}
           -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/${script})
  set_tests_properties(project/${name} PROPERTIES LABELS project)
endfunction()

goldshard_add_script_test(layers layers.cmake)
goldshard_add_script_test(layers_can_fail layers_test.cmake)
goldshard_add_script_test(umbrella umbrella.cmake)
goldshard_add_script_test(includes includes.cmake)
goldshard_add_script_test(portable portable.cmake)
