# `cmake --install` and CPack. Every path in the tree is relative, so it can be moved. The folders
# are always bin, include and lib: the program looks for its plug-ins in ../lib/goldshard.
include(CMakePackageConfigHelpers)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)
install(TARGETS goldshard EXPORT goldshard ARCHIVE DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY include/goldshard DESTINATION include)
install(FILES LICENSE DESTINATION share/doc/goldshard RENAME copyright)
goldshard_write_notices(notices)
install(FILES CHANGELOG.md ${notices} DESTINATION share/doc/goldshard)
install(DIRECTORY docs examples DESTINATION share/doc/goldshard
        PATTERN CMakeLists.txt EXCLUDE PATTERN __pycache__ EXCLUDE)
if(TARGET goldshard_cli)
  install(TARGETS goldshard_cli RUNTIME DESTINATION bin)
endif()

set(config_dir lib/cmake/goldshard)
set(config ${PROJECT_BINARY_DIR}/goldshard-config)
install(EXPORT goldshard NAMESPACE goldshard:: FILE goldshard-targets.cmake
        DESTINATION ${config_dir})
configure_package_config_file(cmake/goldshard-config.cmake.in ${config}.cmake
                              INSTALL_DESTINATION ${config_dir})
# What works with one release works with all later ones.
write_basic_package_version_file(${config}-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${config}.cmake ${config}-version.cmake DESTINATION ${config_dir})

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

set(CPACK_GENERATOR TGZ DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The goldshard project")
set(CPACK_PACKAGE_FILE_NAME
    goldshard-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_GOLDSHARD_ARCH "${GOLDSHARD_ARCH}")
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/package_guard.cmake)

# The archive holds everything. Each plug-in gets a .deb of its own, so that the main one needs
# neither MPI nor CUDA.
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "A C++20 library for sharded layers, and the goldshard program.")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_NAME goldshard)
set(CPACK_DEBIAN_NCCL_PACKAGE_SHLIBDEPS OFF)  # CUDA is often installed without apt.
foreach(plugin MPI NCCL)
  set(CPACK_DEBIAN_${plugin}_PACKAGE_DEPENDS "goldshard (= ${PROJECT_VERSION})")
  set(CPACK_DEBIAN_${plugin}_DESCRIPTION "The plug-in that runs ranks over ${plugin}.")
endforeach()
include(CPack)
