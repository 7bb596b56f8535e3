// Rotary embedding. A thread owns one unit of a position: PAIRS pairs with their angles, which it applies to
// HEADS heads of q or k, or further along the head one vector of lanes that only pass through. Limited by
// memory bandwidth. Guaranteed by choose: every vector is whole and aligned. With JOINED the pairs are
// neighbours in one vector; otherwise they are two vectors, `partner` elements apart. With BY_LANE the tables
// have an entry for each lane, which lies as that does.
//
// Host defines: BY_LANE, HEADS, JOINED, PAIRS, T, TABLE_T, THREADS.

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
        // The entries for the first and the second lane of each pair.
        auto load = [&](f32 (&of_a)[PAIRS], f32 (&of_b)[PAIRS], Table t) {
            typedef Vec<TABLE_T, BY_LANE ? WIDTH : PAIRS> Entries;
            const TABLE_T* from =
                t.data + batch * t.batch_stride + position * t.position_stride + (BY_LANE ? lane : unit * PAIRS);
            const Entries first = Entries::load(from), second = BY_LANE && !JOINED ? Entries::load(from + partner) : first;
            constexpr int STEP = BY_LANE && JOINED ? 2 : 1;
            UNROLL for (int i = 0; i < PAIRS; i++) of_a[i] = first[STEP * i], of_b[i] = second[STEP * i + STEP - 1];
        };
        f32 cos_a[PAIRS], cos_b[PAIRS], sin_a[PAIRS], sin_b[PAIRS];
        load(cos_a, cos_b, p.cos);
        load(sin_a, sin_b, p.sin);
        // The gradient takes the transposed matrix, in which the sines change places.
        const bool swaps = BY_LANE && p.direction < 0;
        UNROLL for (int h = 0; h < HEADS; h++) {
            f32 y[PARTS][WIDTH];
            UNROLL for (int i = 0; i < PAIRS; i++) {
                const int first = JOINED ? 2 * i : i, second = JOINED ? 2 * i + 1 : i;
                const f32 a = x[h][0][first], b = x[h][PARTS - 1][second];
                y[0][first] = a * cos_a[i] - b * (p.direction * (swaps ? sin_b[i] : sin_a[i]));
                y[PARTS - 1][second] = b * cos_b[i] + a * (p.direction * (swaps ? sin_a[i] : sin_b[i]));
            }
            UNROLL for (int part = 0; part < PARTS; part++) x[h][part] = Vec<T, WIDTH>::round(y[part]);
        }
    }
    UNROLL for (int h = 0; h < HEADS; h++, out = settled(out + out_step))
        UNROLL for (int part = 0; part < PARTS; part++)
            if (h < count) x[h][part].store(out + part * partner);
}
