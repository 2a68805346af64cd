# The shipped Metal host over CUDA, whose toolkit is in CUDA. The rest of the core comes ready-made
# from the build in CORE, and the kernels from support/cuda.py.
cmake_minimum_required(VERSION 3.21)
project(kapitsa_gpu_rig LANGUAGES CXX)
include(../metal/over_core.cmake)

add_compile_options(-O1)
find_package(Threads REQUIRED)
find_library(cudart cudart_static HINTS ${CUDA} PATH_SUFFIXES lib lib64 NO_CACHE REQUIRED)

add_library(host OBJECT driver.cpp)
kapitsa_add_metal_host(host)
set_target_properties(host PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_include_directories(host SYSTEM PRIVATE ${CUDA}/include)
target_link_libraries(host PUBLIC ${CORE}/csrc/libkapitsa.a ${cudart} Threads::Threads dl rt)

kapitsa_link_over_core(host rig_test.cpp)
add_executable(pass_time pass_time.cpp)
target_link_libraries(pass_time PRIVATE host)
