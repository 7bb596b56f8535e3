// Scales the f32 sums of some channels of an FP6 product, adds their bias and rounds. A thread takes eight channels.
//
// Host defines: BIAS_T, T, THREADS.

#include "prelude.h"

struct Params {
    const f32* sums;
    T* y;
    const f32* scales;  // Null with block scales.
    const BIAS_T* bias;
    i64 y_stride, first, channels, m;
};

KERNEL(fp6_finish, THREADS, 1) {
    await_earlier_kernels();
    const i64 at = ((i64)blockIdx.x * THREADS + threadIdx.x) * 8, token = at / p.channels;
    const i64 channel = p.first + at % p.channels;
    if (token >= p.m) return;
    const Vec<f32, 4> sums[2] = {Vec<f32, 4>::stream(p.sums + at), Vec<f32, 4>::stream(p.sums + at + 4)};
    f32 results[8];
    UNROLL for (int i = 0; i < 8; i++)
        results[i] = sums[i / 4][i % 4] * (p.scales ? p.scales[channel + i] : 1) + (p.bias ? read(p.bias + channel + i) : 0);
    write(p.y + token * p.y_stride + channel, results);
}
