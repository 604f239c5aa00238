// Which of the built kernels this processor can run.
#pragma once

#include <vector>

#include "job.h"

namespace leanadam {

extern const Kernel baseline_kernel, avx2_kernel, avx512_kernel;

struct InstructionSet {
  const char* name;
  const Kernel* kernel;
};

// Best first. The compiler's test also asks whether the operating system saves the wide registers.
inline std::vector<InstructionSet> runnable_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef LEANADAM_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &avx512_kernel});
  }
#endif
#ifdef LEANADAM_HAS_AVX2
  // The kernel also uses F16C, which older compilers can't ask about. No processor has AVX2 and FMA without it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back({"avx2", &avx2_kernel});
#endif
  sets.push_back({"baseline", &baseline_kernel});
  return sets;
}

}  // namespace leanadam
