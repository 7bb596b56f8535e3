// FP6 codes as operands of matrix cores.

// Row g (half 0) or g + 8 (half 1) of a run, at its true value. Every code is exact and normal in both f16
// and bf16, so it does not matter what the cores do with subnormals.
DEVICE Share decode_run(const u32 (&quads)[4], int half) {
    Share share;
    UNROLL for (int i = 0; i < 4; i++) {
        const Vec<f16, 2> pair = {{widen_pair<10>(quads[i], half)}};
        if (IS_F16) {
            constexpr _Float16 FACTOR = (_Float16)F16_CORRECTION;
            const Registers<_Float16, 2>::Type correction = {FACTOR, FACTOR};
            share.w[i] = __builtin_bit_cast(u32, as_registers<_Float16, 2>(pair) * correction);
        } else {
            share.w[i] = join_halves(__float_as_uint(pair[0] * F16_CORRECTION),
                                     __float_as_uint(pair[1] * F16_CORRECTION), true);
        }
    }
    return share;
}
