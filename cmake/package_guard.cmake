# Runs inside cpack. A package for this processor could die on another's first instruction.
if(CPACK_GOLDSHARD_ARCH STREQUAL "native")
  message(FATAL_ERROR "This build is for this processor alone. To make packages, run "
                      "scripts/package, or configure with -DGOLDSHARD_ARCH=x86-64.")
endif()
