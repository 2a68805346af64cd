# Adds the Metal host and the embedded shaders to a target. The emulation builds from this list too.
function(kapitsa_add_metal target)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  get_filename_component(root ${here}/../../.. ABSOLUTE)
  file(GLOB shaders CONFIGURE_DEPENDS ${root}/metal/*)
  set(embedded ${CMAKE_CURRENT_BINARY_DIR}/shaders.cpp)
  add_custom_command(OUTPUT ${embedded}
    COMMAND ${CMAKE_COMMAND} -DROOT=${root} -DOUTPUT=${embedded} -P ${here}/embed_shaders.cmake
    DEPENDS ${shaders} ${here}/embed_shaders.cmake
      ${root}/csrc/base/mix.h ${root}/csrc/include/kapitsa/tree.h
    VERBATIM)

  set(objective ${here}/device.mm ${here}/stream.mm)
  set_source_files_properties(${objective} PROPERTIES COMPILE_OPTIONS "-fobjc-arc;${ARGN}")
  target_sources(${target} PRIVATE
    ${objective}
    ${embedded}
    ${here}/crossover.cpp
    ${here}/delta_ops.cpp
    ${here}/kv_ops.cpp
    ${here}/metal_backend.cpp
    ${here}/probe.cpp
    ${here}/products.cpp
    ${here}/sampling.cpp
    ${here}/self_test.cpp
    ${here}/sparse_ops.cpp
    ${here}/stream_ops.cpp
  )
  target_include_directories(${target} PRIVATE ${root})
endfunction()
