// The kernel's tables. This file is compiled once for each instruction set, with LEANADAM_KERNEL naming the result.
// The ids are the checkpoint marks of the Python formats and weight modes.

#include "formats/dense.h"
#include "formats/integers.h"
#include "formats/lossless.h"
#include "formats/small_floats.h"
#include "norms.h"
#include "rule.h"
#include "weights.h"

namespace leanadam {
namespace {

constexpr Format kFormats[] = {
    dense_format<Fp32State>(1),     Int8State::format(3),
    Int4State::format(4),           Fp8State::format(5),
    Fp16State::format(6),           dense_format<Bf16State>(7),
    LosslessState<true>::format(8), LosslessState<false>::format(9),
};

constexpr WeightMode kModes[] = {
    weight_mode<Nearest<F32>>(0),     weight_mode<Nearest<BF16>>(1),      weight_mode<Nearest<F16>>(1),
    weight_mode<Stochastic<BF16>>(2), weight_mode<Stochastic<F16>>(2),    weight_mode<Kahan<BF16>>(3),
    weight_mode<Kahan<F16>>(3),       weight_mode<Remainder<uint8_t>>(4), weight_mode<Remainder<uint16_t>>(5),
};

}  // namespace

// Constant data: no code of this file runs until the processor has been checked.
extern const Kernel LEANADAM_KERNEL;
constexpr Kernel LEANADAM_KERNEL{kFormats,
                                 sizeof kFormats / sizeof *kFormats,
                                 kModes,
                                 sizeof kModes / sizeof *kModes,
                                 {sum_squares<F32>, sum_squares<BF16>, sum_squares<F16>}};

}  // namespace leanadam
