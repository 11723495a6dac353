# The docs against the examples and the program. Without Python, ctest lists these as not run.
find_package(Python3 3.10 QUIET COMPONENTS Interpreter)

function(goldshard_add_docs_test name script)
  add_test(NAME docs/${name}
           COMMAND ${Python3_EXECUTABLE} -B ${script} --bin $<TARGET_FILE_DIR:goldshard_cli> ${ARGN})
  set_tests_properties(docs/${name} PROPERTIES LABELS docs TIMEOUT 300
                       DISABLED $<NOT:$<BOOL:${Python3_FOUND}>>)
endfunction()

goldshard_add_docs_test(fresh ${PROJECT_SOURCE_DIR}/scripts/docs/refresh.py --check)
goldshard_add_docs_test(pages ${CMAKE_CURRENT_SOURCE_DIR}/pages_test.py)
goldshard_add_docs_test(rebuild ${CMAKE_CURRENT_SOURCE_DIR}/rebuild_test.py)
