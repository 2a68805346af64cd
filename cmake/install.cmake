# Installs the library, its public headers and the package that provides kapitsa::kapitsa.
include(CMakePackageConfigHelpers)

if(SKBUILD)  # inside the Python package, where `kapitsa --cmake-dir` looks
  set(include_dir kapitsa/include)
  set(library_dir kapitsa/lib)
else()
  include(GNUInstallDirs)
  set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
  set(library_dir ${CMAKE_INSTALL_LIBDIR})
endif()
set(package_dir ${library_dir}/cmake/kapitsa)

# A host written in C is linked by the C compiler, which leaves out the C++ runtime.
set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
foreach(library IN LISTS runtime)
  target_link_libraries(kapitsa INTERFACE $<INSTALL_INTERFACE:$<$<LINK_LANGUAGE:C>:${library}>>)
endforeach()

install(TARGETS kapitsa EXPORT kapitsa
  ARCHIVE DESTINATION ${library_dir}
  INCLUDES DESTINATION ${include_dir})
install(DIRECTORY csrc/include/kapitsa DESTINATION ${include_dir})
install(EXPORT kapitsa NAMESPACE kapitsa:: FILE kapitsaTargets.cmake DESTINATION ${package_dir})

write_basic_package_version_file(kapitsaConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/kapitsaConfig.cmake ${PROJECT_BINARY_DIR}/kapitsaConfigVersion.cmake
  DESTINATION ${package_dir})
