// Gated activations, y = f(gate) · up, and with BACKWARD their gradients. Limited by memory bandwidth.
//
// Host defines: ACTIVATION, BACKWARD, NEARBY, T, THREADS, TURNS, VEC.

#include "elementwise.h"

struct Params {
    Rows<const T> gate, up, dy;
    Rows<T> y, dgate, dup;
    Grid grid;
};

struct Activation {
    f32 value, slope;
};

// a·σ(z) and its slope, given z and a·z′. σ and 1 − σ both come from exp(−|z|), which cannot overflow.
DEVICE Activation times_sigmoid(f32 a, f32 z, f32 a_dz) {
    f32 e = fast_exp(-fabsf(z)), large = fast_reciprocal(1 + e), small = e * large;
    f32 sigmoid = z >= 0 ? large : small, rest = z >= 0 ? small : large;
    return {a * sigmoid, sigmoid * (1 + rest * a_dz)};
}

DEVICE Activation silu(f32 a) { return times_sigmoid(a, a, a); }

// (1 + tanh u) / 2 is σ(2u). Beyond ±100 it is 0 or 1, and the clamp keeps the cube finite.
DEVICE Activation gelu_tanh(f32 a) {
    constexpr f32 LINEAR = 1.5957691216f, CUBIC = LINEAR * 0.044715f;
    f32 c = fabsf(a) > 100 ? copysignf(100, a) : a, square = c * c;
    return times_sigmoid(a, c * (LINEAR + CUBIC * square), c * (LINEAR + 3 * CUBIC * square));
}

// Φ(−|a|) = exp(−a²/2) · t · P(t) for t = 1 / (1 + 0.3·|a|), at half the instructions of erfcf. P is the
// minimax fit of the relative error over |a| ≤ 14.5, where Φ leaves f32's range; evaluated in f32 it is
// within 3e-7.
DEVICE Activation gelu(f32 a) {
    constexpr f32 P[] = {0.00500029512f, 0.0129189212f, -0.113439374f, 0.16003181f, -0.0242543183f,
                         0.117099732f,   0.102580175f,  0.120415583f,  0.11964722f};
    f32 t = fast_reciprocal(1 + 0.3f * fabsf(a)), polynomial = P[0], bell = fast_exp2(a * a * -0.72134752f);
    UNROLL for (int i = 1; i < 9; i++) polynomial = polynomial * t + P[i];
    f32 tail = bell * t * polynomial, below = a < 0 ? tail : 1 - tail;
    return {a * below, below + a * bell * 0.39894228f};
}

struct Inputs {
    Vec<T, VEC> gate, up, dy;
};

DEVICE void write_results(const Params& p, Place place, const Inputs& in) {
#if !BACKWARD
    f32 y[VEC];
    UNROLL for (int i = 0; i < VEC; i++) y[i] = ACTIVATION(in.gate[i]).value;
    round_to<T>(y);
    UNROLL for (int i = 0; i < VEC; i++) y[i] *= in.up[i];
    place.store(p.y, y);
#else
    f32 dgate[VEC], dup[VEC];
    UNROLL for (int i = 0; i < VEC; i++) {
        Activation f = ACTIVATION(in.gate[i]);
        dgate[i] = in.dy[i] * (in.up[i] * f.slope);
        dup[i] = in.dy[i] * f.value;
    }
    place.store(p.dgate, dgate);
    place.store(p.dup, dup);
#endif
}

KERNEL(gated, THREADS, NEARBY ? 4 : 1) {
    await_earlier_kernels();
    Place places[TURNS];
    deal(p.grid, places);
    Inputs inputs[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const Place place = places[turn];
        inputs[turn] = {place.load(p.gate), place.load(p.up), BACKWARD ? place.load(p.dy) : Vec<T, VEC>{}};
    }
    UNROLL for (int turn = 0; turn < TURNS; turn++) write_results(p, places[turn], inputs[turn]);
}
