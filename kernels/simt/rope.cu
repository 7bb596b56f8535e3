// Rotary embedding. A thread owns one unit of a position: PAIRS pairs with their angles, which it applies to
// HEADS heads of q or k, or further along the head one vector of lanes that only pass through. Limited by
// memory bandwidth. Guaranteed by choose: every vector is whole and aligned. With JOINED the pairs are
// neighbours in one vector; otherwise they are two vectors, `partner` elements apart.
//
// Host defines: HEADS, JOINED, PAIRS, T, TABLE_T, THREADS.

#include "prelude.h"

struct Strides {
    i64 batch, head, position;
};

struct Heads {
    const T* input;
    T* out;
    Strides in_strides, out_strides;
    i64 count, copied_units;
};

struct Table {
    const TABLE_T* data;
    i64 batch_stride, position_stride;
};

struct Params {
    Heads tensors[2];
    Table cos, sin;
    u64 units, turned_units, q_runs, runs, positions, batches;  // a run is HEADS heads
    i64 pairs, unit_step, partner;
    u32 heads_are_inner;
    f32 direction;
};

constexpr int WIDTH = JOINED ? 2 * PAIRS : PAIRS, PARTS = JOINED ? 1 : 2;

// Takes the remainder by `size` off `index`.
DEVICE u64 take(u64& index, u64 size) {
    u64 rest = (index | size) >> 32 ? index / size : (u32)index / (u32)size, taken = index - rest * size;
    index = rest;
    return taken;
}

KERNEL(rope, THREADS, HEADS > 2 ? 4 : 1) {
    u64 batch = (u64)blockIdx.x * THREADS + threadIdx.x, unit = take(batch, p.units), run, position;
    if (p.heads_are_inner) run = take(batch, p.runs), position = take(batch, p.positions);
    else position = take(batch, p.positions), run = take(batch, p.runs);
    const Heads& heads = p.tensors[run >= p.q_runs];
    const i64 head = (run >= p.q_runs ? run - p.q_runs : run) * HEADS;
    await_earlier_kernels();
    if (batch >= p.batches || unit >= p.turned_units + heads.copied_units) return;

    const bool turns = unit < p.turned_units;
    const i64 lane = turns ? unit * p.unit_step : 2 * p.pairs + (unit - p.turned_units) * WIDTH;
    auto offset = [&](Strides s) { return batch * s.batch + head * s.head + position * s.position + lane; };
    const T* in = settled(heads.input + offset(heads.in_strides));
    T* out = settled(heads.out + offset(heads.out_strides));
    const int count = least<i64>(heads.count - head, HEADS);
    Vec<T, WIDTH> x[HEADS][PARTS];
    // What is not needed repeats the access before it, in fewer instructions than a condition takes.
    const i64 partner = turns ? p.partner : 0, in_step = heads.in_strides.head, out_step = heads.out_strides.head;
    UNROLL for (int h = 0; h < HEADS; h++, in += h < count ? in_step : 0)
        UNROLL for (int part = 0; part < PARTS; part++) x[h][part] = Vec<T, WIDTH>::load(in + part * partner);

    if (turns) {
        auto angles = [&](Table t) {
            return Vec<TABLE_T, PAIRS>::load(t.data + batch * t.batch_stride + position * t.position_stride +
                                             unit * PAIRS);
        };
        const auto cos = angles(p.cos), sin = angles(p.sin);
        UNROLL for (int h = 0; h < HEADS; h++) {
            f32 y[PARTS][WIDTH];
            UNROLL for (int i = 0; i < PAIRS; i++) {
                const int first = JOINED ? 2 * i : i, second = JOINED ? 2 * i + 1 : i;
                const f32 a = x[h][0][first], b = x[h][PARTS - 1][second], s = p.direction * sin[i];
                y[0][first] = a * cos[i] - b * s;
                y[PARTS - 1][second] = b * cos[i] + a * s;
            }
            UNROLL for (int part = 0; part < PARTS; part++) x[h][part] = Vec<T, WIDTH>::round(y[part]);
        }
    }
    UNROLL for (int h = 0; h < HEADS; h++, out = settled(out + out_step))
        UNROLL for (int part = 0; part < PARTS; part++)
            if (h < count) x[h][part].store(out + part * partner);
}
