// Which rows with block scales `fp6_widen.cu` cannot make exactly.

#pragma once

#include "fp6.h"

// For 16 bits of type X, from the row's word after the last tile. A scale of 0 counts as nothing in f16; see
// block_scale().
template <class X> DEVICE bool is_beyond(u32 range) {
    const u32 greatest = range & 255, lowest = range >> 8;
    return same_type<X, f16> ? greatest > 127 + 11 || (greatest > 0 && lowest < 127 - 20) : greatest > 127 + 123;
}
