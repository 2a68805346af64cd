# The shipped Metal host against the stand-in, with sanitizers. It is a project of its own because
# it needs clang. The rest of the core comes ready-made from the build in CORE.
cmake_minimum_required(VERSION 3.20)
project(kapitsa_emulation LANGUAGES CXX)

get_filename_component(root ../.. ABSOLUTE)
include(${root}/csrc/backend/metal/sources.cmake)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(sanitizers -fsanitize=address -shared-libsan)
add_compile_options(-gline-tables-only -ffp-contract=off -Wall -Wextra -Wpedantic -Wshadow -Werror)
add_compile_options(${sanitizers})
add_link_options(${sanitizers})
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-x86_64.so
  OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
get_filename_component(CMAKE_BUILD_RPATH ${runtime} DIRECTORY)
include_directories(${root}/csrc ${root}/csrc/include emulation emulation/include)

add_library(emulation SHARED emulation/buffers.cpp emulation/commands.cpp emulation/device.cpp
  emulation/gpu.cpp emulation/libraries.cpp emulation/objects.cpp emulation/traffic.cpp)
set_source_files_properties(emulation/gpu.cpp emulation/traffic.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-mavx2;-mfma;-fno-sanitize=address")

# The runtime that GNU/Linux usually has refuses ARC. ObjFW's interface is the easiest to supply.
add_library(host OBJECT)
kapitsa_add_metal(host -fobjc-runtime=objfw -fno-objc-exceptions -fblocks)
target_link_libraries(host PUBLIC emulation ${CORE}/csrc/libkapitsa.a)

# The operation suite is the CPU's own, which takes in Metal wherever there is one.
set(suite accept_test.cpp attention_test.cpp delta_test.cpp draft_ops_test.cpp elementwise_test.cpp
  experts_test.cpp harness.cpp operands.cpp product_test.cpp random_model.cpp
  short_convolution_test.cpp top_choices_test.cpp weights.cpp)
list(TRANSFORM suite REPLACE ".+" "${CORE}/tests/cpp/CMakeFiles/kapitsa_tests.dir/\\0.o")
add_executable(metal_tests host_test.cpp ${suite})
target_include_directories(metal_tests PRIVATE ${root} ${root}/tests/cpp)
target_link_libraries(metal_tests PRIVATE host)

add_executable(metal_counts counts.cpp)
target_link_libraries(metal_counts PRIVATE host)

# kapitsa._core once more. The host's objects come first, so absent.cpp's is never linked.
file(GLOB bindings CONFIGURE_DEPENDS ${CORE}/csrc/CMakeFiles/_core.dir/Unity/*.o)
add_library(_core MODULE ${bindings})
set_target_properties(_core PROPERTIES PREFIX "")
target_link_libraries(_core PRIVATE host)
