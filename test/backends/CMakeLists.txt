# What needs MPI, CUDA's headers or a GPU is listed as skipped where that is missing.
function(goldshard_add_backend_test name)
  add_test(NAME backends/${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/test)
  set_tests_properties(backends/${name} PROPERTIES LABELS backends TIMEOUT 300 SKIP_RETURN_CODE 77)
endfunction()

function(goldshard_skip_backend_test name reason)
  goldshard_add_backend_test(${name} sh -c "echo '${reason}' && exit 77")
endfunction()

function(goldshard_add_backend_program name source)
  add_executable(${name} ${source})
  goldshard_configure(${name})
  target_link_libraries(${name} PRIVATE test_support ${ARGN})
endfunction()

foreach(plugin old_plugin lossy_plugin)
  add_library(${plugin} MODULE ${plugin}.cpp)
  goldshard_configure(${plugin})
  target_include_directories(${plugin} PRIVATE ${PROJECT_SOURCE_DIR}/include)
endforeach()
goldshard_add_backend_program(test_loader loader_test.cpp)
file(REAL_PATH ${PROJECT_BINARY_DIR} build)
target_compile_definitions(test_loader PRIVATE OLD_PLUGIN="$<TARGET_FILE:old_plugin>"
                           PLUGIN_FOLDER="${build}/lib/goldshard")
add_dependencies(test_loader old_plugin)
goldshard_add_backend_test(loader test_loader)

goldshard_add_backend_test(nccl_version backends/nccl_version.sh ${CMAKE_COMMAND}
                           -G ${CMAKE_GENERATOR} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER})

if(TARGET goldshard_nccl)
  goldshard_sources(sources nccl_double)
  add_library(nccl_double SHARED ${sources})
  goldshard_configure(nccl_double)
  target_include_directories(nccl_double PRIVATE .. ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(nccl_double PUBLIC goldshard_nccl_objects Threads::Threads)
  goldshard_add_backend_program(test_nccl nccl_test.cpp nccl_double)
  target_compile_definitions(test_nccl PRIVATE NCCL_DOUBLE="$<TARGET_FILE:nccl_double>")
  goldshard_add_backend_test(nccl_double test_nccl)
else()
  goldshard_skip_backend_test(nccl_double "The NCCL plug-in was not built.")
endif()

if(TARGET goldshard_cli)
  goldshard_add_backend_test(nccl_gpu backends/nccl_gpu.sh $<TARGET_FILE:goldshard_cli>)
  set_tests_properties(backends/nccl_gpu PROPERTIES LABELS "backends;gpu")
endif()

if(NOT TARGET goldshard_mpi OR NOT MPIEXEC_EXECUTABLE)
  goldshard_skip_backend_test(mpi "The MPI plug-in was not built.")
  return()
endif()

set(launch ${CMAKE_CURRENT_SOURCE_DIR}/launch ${MPIEXEC_EXECUTABLE})
find_package(MPI QUIET COMPONENTS CXX)
goldshard_add_backend_program(test_mpi_host mpi_host.cpp MPI::MPI_CXX)
add_dependencies(test_mpi_host goldshard_mpi)
goldshard_add_backend_test(mpi_host ${launch} 3 $<TARGET_FILE:test_mpi_host>)
goldshard_add_backend_program(test_mpi_exit mpi_exit.cpp)
add_dependencies(test_mpi_exit goldshard_mpi)
goldshard_add_backend_test(mpi_exit backends/mpi.sh $<TARGET_FILE:test_mpi_exit>
                           ${MPIEXEC_EXECUTABLE} exit)

if(TARGET goldshard_cli)
  foreach(part conform check train errors verdict srun)
    goldshard_add_backend_test(mpi_${part} backends/mpi.sh $<TARGET_FILE:goldshard_cli>
                               ${MPIEXEC_EXECUTABLE} ${part} $<TARGET_FILE:lossy_plugin>)
  endforeach()
  goldshard_add_backend_test(mpi_two_hosts ../scripts/two-hosts $<TARGET_FILE:goldshard_cli>)
endif()

if(TARGET test_scenarios)
  foreach(ranks 2 3 4 8)
    goldshard_add_backend_test(mpi_scenarios_${ranks} ${launch} ${ranks}
                               $<TARGET_FILE:test_scenarios> --no-intro)
    set_tests_properties(backends/mpi_scenarios_${ranks} PROPERTIES LABELS "backends;scenario"
      ENVIRONMENT "GOLDSHARD_TEST_BACKEND=mpi;GOLDSHARD_TEST_PROCESSES=${ranks}"
      FAIL_REGULAR_EXPRESSION "assertions: +0 ")
  endforeach()
endif()
