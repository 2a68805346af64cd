# cmake -DROOT=<the repository> -DOUTPUT=<a .cpp file> -P embed_shaders.cmake
#
# With -DFOLDER=<a folder>, each source is also written there, for Apple's offline compiler.
#
# Metal compiles from a string at run time, where it cannot follow a local include.
cmake_minimum_required(VERSION 3.20)

function(flatten path result)
  file(READ ${path} text)
  set(included "")
  while(text MATCHES "#include \"([^\"]+)\"\n")
    set(name ${CMAKE_MATCH_1})
    set(line "${CMAKE_MATCH_0}")
    set(header "")
    if(NOT name IN_LIST included)
      list(APPEND included ${name})
      foreach(folder ${ROOT} ${ROOT}/csrc ${ROOT}/csrc/include)
        if(EXISTS ${folder}/${name})
          file(READ ${folder}/${name} header)
        endif()
      endforeach()
      if(header STREQUAL "")
        message(FATAL_ERROR "${path} includes ${name}, which does not exist")
      endif()
    endif()
    string(FIND "${text}" "${line}" start)
    string(LENGTH "${line}" length)
    math(EXPR end "${start} + ${length}")
    string(SUBSTRING "${text}" 0 ${start} before)
    string(SUBSTRING "${text}" ${end} -1 after)
    set(text "${before}${header}${after}")
  endwhile()
  string(REPLACE "#pragma once\n" "" text "${text}")
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

file(GLOB paths ${ROOT}/metal/*.metal)
set(entries "")
foreach(path ${paths})
  get_filename_component(name ${path} NAME)
  flatten(${path} source)
  if(DEFINED FOLDER)
    file(WRITE ${FOLDER}/${name} "${source}")
  endif()
  string(APPEND entries "{\"${name}\", R\"shader(// ${name}\n${source})shader\"},\n")
endforeach()
string(SHA256 digest "${entries}")

file(WRITE ${OUTPUT} "// Made by embed_shaders.cmake.
#include \"backend/metal/shaders.h\"

#include \"backend/metal/metal_backend.h\"

namespace kapitsa::metal {

constexpr Shader kShaders[] = {
${entries}};

std::span<const Shader> shaders() { return kShaders; }
std::string shader_digest() { return \"${digest}\"; }

}  // namespace kapitsa::metal
")
