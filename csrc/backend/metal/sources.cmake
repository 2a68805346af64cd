# The Metal host's files. The emulation and the GPU rig build from this list too.

function(kapitsa_metal_sources result)
  set(sources
    crossover.cpp
    delta_ops.cpp
    device.cpp
    kv_ops.cpp
    metal_backend.cpp
    probe.cpp
    products.cpp
    sampling.cpp
    self_test.cpp
    sparse_ops.cpp
    stream.cpp
    stream_ops.cpp
  )
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# Adds the embedded shaders to a target, and all of the host but its driver.
function(kapitsa_add_metal_host target)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  get_filename_component(root ${here}/../../.. ABSOLUTE)
  file(GLOB shaders CONFIGURE_DEPENDS ${root}/metal/*)
  set(embedded ${CMAKE_CURRENT_BINARY_DIR}/shaders.cpp)
  add_custom_command(OUTPUT ${embedded}
    COMMAND ${CMAKE_COMMAND} -DROOT=${root} -DOUTPUT=${embedded} -P ${here}/embed_shaders.cmake
    DEPENDS ${shaders} ${here}/embed_shaders.cmake
      ${root}/csrc/base/mix.h ${root}/csrc/include/kapitsa/tree.h
    VERBATIM)

  kapitsa_metal_sources(sources)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP metal)
  target_sources(${target} PRIVATE ${embedded} ${sources})
  target_include_directories(${target} PRIVATE ${root})
endfunction()

# The same, and Apple's driver, which is compiled with any further arguments.
function(kapitsa_add_metal target)
  kapitsa_add_metal_host(${target})
  set(driver ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/driver.mm)
  set_source_files_properties(${driver} PROPERTIES COMPILE_OPTIONS "-fobjc-arc;${ARGN}")
  target_sources(${target} PRIVATE ${driver})
endfunction()

# Sets `result` to the compiler's first error in the host, or to nothing if there is none.
function(kapitsa_try_metal result)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  get_filename_component(root ${here}/../../.. ABSOLUTE)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/metal_trial)

  # One unit, as in the build itself.
  kapitsa_metal_sources(lines)
  list(TRANSFORM lines REPLACE ".+" "#include \"\\0\"\n")
  file(WRITE ${folder}.cpp ${lines})

  message(STATUS "Trying to compile the Metal host")
  try_compile(compiles ${folder} SOURCES ${here}/driver.mm COMPILE_DEFINITIONS -fobjc-arc
    OUTPUT_VARIABLE output
    CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${root};${root}/csrc;${root}/csrc/include")
  if(compiles)
    try_compile(compiles ${folder} SOURCES ${folder}.cpp
      OUTPUT_VARIABLE output
      CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${root};${root}/csrc;${root}/csrc/include")
  endif()
  set(error "")
  if(NOT compiles)
    string(REGEX MATCH "[^\n]*error: [^\n]*" error "${output}\nerror: the compiler gave no reason")
    string(REPLACE "${root}/" "" error "${error}")
  endif()
  unset(compiles CACHE)
  set(${result} "${error}" PARENT_SCOPE)
endfunction()
