// Every kernel, and the source that holds it. embed_shaders.cmake defines this.
#pragma once

#include <span>
#include <string>

namespace kapitsa::metal {

struct Shader {
  const char* kernel;
  const char* file;  // in metal/
  const char* text;  // of that file, with its includes written out
  const char* only;  // where the file has a list of variants, the line that makes this kernel

  // What is compiled. The file's other variants are left out.
  std::string source() const { return std::string("#define ONLY ") + only + "\n" + text; }
};

std::span<const Shader> shaders();

}  // namespace kapitsa::metal
