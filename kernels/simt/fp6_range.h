// Which rows with block scales cannot be decoded exactly, scales and all.

#pragma once

#include "fp6.h"

// For 16 bits of type X, from the row's word after the last tile. A scale of 0 counts as nothing in f16; see
// block_scale().
template <class X> DEVICE bool is_beyond(u32 range) {
    const u32 greatest = range & 255, lowest = range >> 8;
    return same_type<X, f16> ? greatest > 127 + 11 || (greatest > 0 && lowest < 127 - 20) : greatest > 127 + 123;
}

// The same for E4M3, with a scale for the row. Far from 1, the product of that and a token's could leave f32.
DEVICE bool is_beyond_e4m3(u32 range) {
    const u32 greatest = range & 255, lowest = range >> 8;
    return greatest - lowest > FP8_SPAN || (greatest > 0 && (greatest < 127 - 60 || greatest > 127 + 60));
}
