// sm_120's mma.sync.m16n8k32 with kind::mxf8f6f4 and block scales, by shuffles, for the stand-in for HIP.
//
// The layouts are those of CUTLASS's traits for the instruction, turned round to give the lane that holds an element.
// The place of six bits in their byte is from the PTX ISA.

// `code` has a sign, so many bits of exponent, and so many of mantissa.
inline double value_of_code(unsigned code, int exponent_bits, int mantissa_bits) {
    const int exponent = code >> mantissa_bits & (1 << exponent_bits) - 1, mantissa = code & (1 << mantissa_bits) - 1;
    const bool is_nan = exponent_bits == 4 && (code & 127) == 127;
    if (is_nan || code >> (1 + exponent_bits + mantissa_bits)) return __builtin_nan("");
    const int units = exponent ? (mantissa + (1 << mantissa_bits)) << (exponent - 1) : mantissa;
    const double magnitude = (double)units / (1 << (mantissa_bits + (1 << (exponent_bits - 1)) - 2));
    return code >> (exponent_bits + mantissa_bits) ? -magnitude : magnitude;
}

inline double value_of_scale(unsigned word) {
    return (word & 255) == 255 ? __builtin_nan("") : __builtin_bit_cast(double, (word & 255) + 896ull << 52);
}

inline bool contains(const char* text, const char* part) {
    for (; *text; text++)
        for (int i = 0; text[i] == part[i] || !part[i]; i++)
            if (!part[i]) return true;
    return false;
}

inline void emulate(const char* text, float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2,
                    unsigned a3, unsigned b0, unsigned b1, unsigned scale_a, unsigned scale_b) {
    const char* operands = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {0, 0}, {%11}, {0, 0};";
    const int mantissa_bits = contains(text, ".f32.e2m3.e4m3.f32.ue8m0") ? 3 : 2;
    if (!contains(text, operands) || (mantissa_bits == 2 && !contains(text, ".f32.e3m2.e4m3.f32.ue8m0"))) __builtin_trap();

    const unsigned a[4] = {a0, a1, a2, a3}, b[2] = {b0, b1};
    float* d[4] = {&d0, &d1, &d2, &d3};
    // The lane's sums are those of two rows by two columns.
    const int first_row = __stand_in_lane / 4, first_column = __stand_in_lane % 4 * 2;
    double rows[2][32], columns[2][32];
    for (int i = 0; i < 2; i++) {
        const int row = first_row + 8 * i, column = first_column + i;
        const double row_scale = value_of_scale(__shfl(scale_a, 4 * (row % 8) + row / 8));
        const double column_scale = value_of_scale(__shfl(scale_b, 4 * column));
        for (int k = 0; k < 32; k += 4) {
            const unsigned of_row = __shfl(a[i + 2 * (k / 16)], 4 * (row % 8) + k % 16 / 4);
            const unsigned of_column = __shfl(b[k / 16], 4 * column + k % 16 / 4);
            for (int byte = 0; byte < 4; byte++) {
                rows[i][k + byte] = value_of_code(of_row >> 8 * byte & 255, 5 - mantissa_bits, mantissa_bits) * row_scale;
                columns[i][k + byte] = value_of_code(of_column >> 8 * byte & 255, 4, 3) * column_scale;
            }
        }
    }
    for (int i = 0; i < 4; i++) {
        double sum = *d[i];
        for (int k = 0; k < 32; k++) sum += rows[i / 2][k] * columns[i % 2][k];
        *d[i] = sum;
    }
}
