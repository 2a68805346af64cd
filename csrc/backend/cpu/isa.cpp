#include "backend/cpu/isa.h"

#if defined(KAPITSA_X86)
#include <cpuid.h>
#elif defined(KAPITSA_ARM) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#include <string>

#include "base/check.h"

namespace kapitsa::cpu {

#define KAPITSA_DECLARE_ISA(name) \
  namespace name {                \
  extern const Kernels kKernels;  \
  }

KAPITSA_DECLARE_ISA(portable)
KAPITSA_DECLARE_ISA(avx2)
KAPITSA_DECLARE_ISA(avxvnni)
KAPITSA_DECLARE_ISA(avx512bw)
KAPITSA_DECLARE_ISA(avx512)
KAPITSA_DECLARE_ISA(neon)
KAPITSA_DECLARE_ISA(i8mm)

namespace {

#if defined(KAPITSA_X86)
// __builtin_cpu_supports also checks that the system saves the wide registers.
bool has_avx2() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

[[maybe_unused]] bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl");
}

// Older compilers have no name for it in __builtin_cpu_supports.
[[maybe_unused]] bool has_avxvnni() {
  unsigned eax = 0;
  unsigned unused = 0;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 &&
         (eax & bit_AVXVNNI) != 0;
}
#elif defined(KAPITSA_ARM)
bool has_dot_products() {
#if defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__APPLE__)
  return true;  // every Apple silicon Mac
#else
  return false;
#endif
}
#endif

}  // namespace

std::vector<Isa> available_isas() {
  std::vector<Isa> isas;
#if defined(KAPITSA_X86)
#if !defined(KAPITSA_SANITIZE)
  if (has_avx512() && __builtin_cpu_supports("avx512vnni"))
    isas.push_back({"avx512", &avx512::kKernels});
  if (has_avx512()) isas.push_back({"avx512bw", &avx512bw::kKernels});
  if (has_avxvnni()) isas.push_back({"avxvnni", &avxvnni::kKernels});
#endif
  if (has_avx2()) isas.push_back({"avx2", &avx2::kKernels});
#elif defined(KAPITSA_ARM)
#if defined(__linux__)
  if (has_dot_products() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0) {
    isas.push_back({"i8mm", &i8mm::kKernels});
  }
#endif
  if (has_dot_products()) isas.push_back({"neon", &neon::kKernels});
#endif
  isas.push_back({"portable", &portable::kKernels});
  return isas;
}

Isa find_isa(std::string_view name) {
  std::string names;
  for (const Isa& isa : available_isas()) {
    if (name.empty() || isa.name == name) return isa;
    names.append(names.empty() ? "" : ", ").append(isa.name);
  }
  fail("the instruction set '", name, "' is not available on this machine, which has: ", names);
}

}  // namespace kapitsa::cpu
