# goldshard.hpp must include every public header in ROOT, apart from the opt-in ones.
file(GLOB_RECURSE headers RELATIVE ${ROOT}/include ${ROOT}/include/goldshard/*.hpp)
list(FILTER headers EXCLUDE REGEX "^goldshard/(goldshard.hpp|interop/|comm/plugin.hpp)")
file(READ ${ROOT}/include/goldshard/goldshard.hpp umbrella)
foreach(header ${headers})
  if(NOT umbrella MATCHES "#include <${header}>")
    message(SEND_ERROR " goldshard.hpp lacks #include <${header}>")
  endif()
endforeach()
