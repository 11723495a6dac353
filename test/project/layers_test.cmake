# Plants one wrong #include at a time in SCRATCH, and expects layers.cmake to name it.
cmake_minimum_required(VERSION 3.22)

function(expect_refusal file header reason)
  file(REMOVE_RECURSE ${SCRATCH}/planted)
  file(WRITE ${SCRATCH}/planted/${file} "#include <vector>\n#include ${header}\n")
  execute_process(
    COMMAND ${CMAKE_COMMAND} -DROOT=${SCRATCH}/planted -P ${CMAKE_CURRENT_LIST_DIR}/layers.cmake
    RESULT_VARIABLE failed ERROR_VARIABLE report)
  if(NOT failed OR NOT report MATCHES "${reason}")
    message(SEND_ERROR "${header} in ${file}: expected '${reason}', but got '${report}'")
  endif()
endfunction()

expect_refusal(src/autodiff/a.cpp <goldshard/comm/group.hpp> "comm comes after autodiff")
expect_refusal(src/core/a.cpp "\"tensor/strided.hpp\"" "tensor comes after core")
expect_refusal(src/core/a.cpp "\"../tensor/strided.hpp\"" "paths start at")
expect_refusal(src/core/a.cpp <goldshard/goldshard.hpp> "every layer")
expect_refusal(src/comm/a.cpp <goldshard/nn/linear.hpp> "comm does not use nn")
expect_refusal(src/nn/a.cpp <Eigen/Core> "nn does not use Eigen")
expect_refusal(src/comm/a.cpp <mpi.h> "comm does not use mpi")
expect_refusal(src/optim/a.cpp <nlohmann/json.hpp> "optim does not use nlohmann")
expect_refusal(include/goldshard/tensor/a.hpp <Eigen/Core> "must not need Eigen")
expect_refusal(include/goldshard/nn/a.hpp "\"core/text.hpp\"" "only public ones")
expect_refusal(src/misc/a.cpp <string> "in no layer")
