# Tests of the tree itself.
add_test(NAME project/layers COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}
         -P ${CMAKE_CURRENT_SOURCE_DIR}/layers.cmake)
add_test(NAME project/layers_can_fail COMMAND ${CMAKE_COMMAND} -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}
         -P ${CMAKE_CURRENT_SOURCE_DIR}/layers_test.cmake)
set_tests_properties(project/layers project/layers_can_fail PROPERTIES LABELS project)
