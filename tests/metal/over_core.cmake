# For the projects that put a Metal host of their own over the ready-made build in CORE.
get_filename_component(root ${CMAKE_CURRENT_LIST_DIR}/../.. ABSOLUTE)
include(${root}/csrc/backend/metal/sources.cmake)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-ffp-contract=off -Wall -Wextra -Wpedantic -Wshadow -Werror)
include_directories(${root}/csrc ${root}/csrc/include)

# Makes metal_tests, with the tests in `source`, and kapitsa._core once more. The host's objects come
# first, so absent.cpp's is never linked.
function(kapitsa_link_over_core host source)
  # The operation suite is the CPU's own, which takes in Metal wherever there is one.
  set(suite accept_test.cpp attention_test.cpp delta_test.cpp draft_ops_test.cpp elementwise_test.cpp
    experts_test.cpp harness.cpp operands.cpp product_test.cpp random_model.cpp
    short_convolution_test.cpp top_choices_test.cpp weights.cpp)
  list(TRANSFORM suite REPLACE ".+" "${CORE}/tests/cpp/CMakeFiles/kapitsa_tests.dir/\\0.o")
  add_executable(metal_tests ${source} ${suite})
  target_include_directories(metal_tests PRIVATE ${root} ${root}/tests/cpp)
  target_link_libraries(metal_tests PRIVATE ${host})

  file(GLOB bindings CONFIGURE_DEPENDS ${CORE}/csrc/CMakeFiles/_core.dir/Unity/*.o)
  add_library(_core MODULE ${bindings})
  set_target_properties(_core PROPERTIES PREFIX "")
  target_link_libraries(_core PRIVATE ${host})
endfunction()
