# cmake -S . -B build -Dkapitsa_DIR="$(kapitsa --cmake-dir)" && cmake --build build
cmake_minimum_required(VERSION 3.20)
project(c_host LANGUAGES C)

find_package(kapitsa 0.1 CONFIG REQUIRED)

add_executable(c_host main.c)
set_target_properties(c_host PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(c_host PRIVATE kapitsa::kapitsa)
