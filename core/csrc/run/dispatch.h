// Which of the built kernels this processor can run.
#pragma once

#include <vector>

#ifdef LEANADAM_HAS_AVX2
#include <cpuid.h>
#endif

#include "job.h"

namespace leanadam {

extern const Kernel baseline_kernel, avx2_kernel, avx512_kernel;

struct InstructionSet {
  const char* name;
  const Kernel* kernel;
};

// Best first. __builtin_cpu_supports would need a runtime library that Clang doesn't link on every system.
inline std::vector<InstructionSet> runnable_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef LEANADAM_HAS_AVX2
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned basic = 0, extended = 0, saved = 0, unused[3];
  __get_cpuid(1, unused, unused + 1, &basic, unused + 2);
  __get_cpuid_count(7, 0, unused, &extended, unused + 1, unused + 2);
  // The registers that the operating system saves: 0x06 is the 256-bit ones, and 0xe0 the 512-bit ones and the masks.
  if (has(basic, bit_OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused[0]) : "c"(0));
  if (has(basic, bit_AVX | bit_FMA | bit_F16C) && has(extended, bit_AVX2) && has(saved, 0x06)) {
#ifdef LEANADAM_HAS_AVX512
    if (has(extended, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) && has(saved, 0xe0)) {
      sets.push_back({"avx512", &avx512_kernel});
    }
#endif
    sets.push_back({"avx2", &avx2_kernel});
  }
#endif
  sets.push_back({"baseline", &baseline_kernel});
  return sets;
}

}  // namespace leanadam
