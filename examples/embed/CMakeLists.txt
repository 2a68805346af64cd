# cmake -S . -B build -Dkapitsa_DIR="$(kapitsa --cmake-dir)" && cmake --build build
cmake_minimum_required(VERSION 3.20)
project(embed LANGUAGES CXX)

find_package(kapitsa 0.1 CONFIG REQUIRED)

add_executable(embed main.cpp)
target_link_libraries(embed PRIVATE kapitsa::kapitsa)
