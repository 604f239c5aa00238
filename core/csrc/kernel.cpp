// The kernel's tables. This file is compiled once for each instruction set, with LEANADAM_KERNEL naming the result.
// The ids are the checkpoint marks of the Python formats and weight modes.

#include "formats/dense.h"
#include "formats/factor_sums.h"
#include "formats/factored.h"
#include "formats/integers.h"
#include "formats/lossless/moments.h"
#include "formats/signed.h"
#include "formats/small_floats.h"
#include "rules/adam.h"
#include "rules/factored.h"
#include "rules/lion.h"
#include "rules/muon.h"
#include "run/norms.h"
#include "run/table.h"
#include "weights.h"

namespace leanadam {
namespace {

using Rules = List<Adam, AmsGrad, AdamFactored, Lion, Muon, Proposal<Muon>>;

using Formats = List<Format<1, Fp32<AdamPair>, Fp32<Positive>>,                //
                     Format<3, Int8Pair, Int8Positive>,                        //
                     Format<4, Int4Pair, Int8Positive>,                        //
                     Format<5, Fp8Pair, Fp8Positive>,                          //
                     Format<6, Fp16Pair, Fp16Positive>,                        //
                     Format<7, Bf16<AdamPair>, Bf16<Positive>>,                //
                     Format<8, LosslessPair<true>, LosslessPositive<true>>,    //
                     Format<9, LosslessPair<false>, LosslessPositive<false>>,  //
                     Format<10, Fp32<Signed>>,                                 //
                     Format<12, Bf16<Signed>>,                                 //
                     Format<13, Int8Signed>,                                   //
                     Format<18, FactoredFloats<Fp32<Signed>>>,                 //
                     Format<19, FactoredFloats<Bf16<Signed>>>,                 //
                     Format<20, FactoredIntegers<8>>,                          //
                     Format<21, FactoredIntegers<4>>>;

constexpr Steppers kSteppers(Rules{}, Formats{});

constexpr WeightMode kModes[] = {
    weight_mode<Nearest<F32>>(0),     weight_mode<Nearest<BF16>>(1),      weight_mode<Nearest<F16>>(1),
    weight_mode<Stochastic<BF16>>(2), weight_mode<Stochastic<F16>>(2),    weight_mode<Kahan<BF16>>(3),
    weight_mode<Kahan<F16>>(3),       weight_mode<Remainder<uint8_t>>(4), weight_mode<Remainder<uint16_t>>(5),
};

}  // namespace

// Constant data: no code of this file runs until the processor has been checked.
extern const Kernel LEANADAM_KERNEL;
constexpr Kernel LEANADAM_KERNEL{kSteppers.items,
                                 kSteppers.count,
                                 kModes,
                                 sizeof kModes / sizeof *kModes,
                                 {sum_squares<F32>, sum_squares<BF16>, sum_squares<F16>},
                                 {sum_band<F32>, sum_band<BF16>, sum_band<F16>},
                                 total_of,
                                 page_is_whole};

}  // namespace leanadam
