// The few operations that the compiler's vector extensions lack or compile badly. Each instruction set has a file of
// them, and no code outside this folder names an instruction set. Besides those whose names say it all:
//
//   kHasMasks                   whether `where_nonzero` is all but free
//   load, store                 of narrow integers in each lane's low bits. Stored values must fit
//   load_high, store_high       the same in each lane's high bits
//   store_two(p, a, b)          two vectors' 16-bit values
//   pack(a, b, c, d)            four vectors' bytes, in order. Values above 255 become 255
//   spread(p)                   each byte sixteen times
//   fold_pairs(a, b, combine)   lanes 0 and 1 combined, then lanes 2 and 3, and so on through both vectors
//   where_nonzero(codes, x)     for codes that are not negative
//   greatest_magnitude(a, x)    for finite values, and an `a` that is not negative
//   with_top_byte(x, top)       the low 24 bits of `x`, under the high 8 of `top`
#pragma once

#if defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#else
#include "baseline.h"
#endif
