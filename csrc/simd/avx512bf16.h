// AVX-512 with vdpbf16ps, which does two bfloat16 multiply-adds in each lane.
#pragma once

#include "avx512.h"

#define ATTNMUX_HAS_PAIR_DOT

namespace attnmux::ATTNMUX_ISA {

// Each lane of a and b holds two bfloat16: c + a.low * b.low + a.high * b.high.
inline Vec pair_dot(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }

}  // namespace attnmux::ATTNMUX_ISA
