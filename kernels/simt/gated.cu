// Gated activations, y = f(gate) · up, and with BACKWARD their gradients. Limited by memory bandwidth.

struct Params {
    Rows<const T> gate, up, dy;
    Rows<T> y, dgate, dup;
    Grid grid;
};

struct Activation { f32 value, slope; };

// a·σ(z) and its slope, given z and its slope. σ and 1 − σ both come from exp(−|z|), which cannot overflow.
DEVICE Activation times_sigmoid(f32 a, f32 z, f32 dz) {
    f32 e = fast_exp(-fabsf(z)), large = fast_reciprocal(1 + e), small = e * large;
    f32 sigmoid = z >= 0 ? large : small, rest = z >= 0 ? small : large;
    return {a * sigmoid, sigmoid * (1 + a * rest * dz)};
}

DEVICE Activation silu(f32 a) { return times_sigmoid(a, a, 1); }

KERNEL(gated, THREADS, 1) {
    await_earlier_kernels();
    Place place = Place::of_thread(p.grid);
    Vec<T, VEC> gate = place.load(p.gate), up = place.load(p.up);
#if !BACKWARD
    f32 y[VEC];
    UNROLL for (int i = 0; i < VEC; i++) y[i] = ACTIVATION(gate[i]).value;
    round_to<T>(y);
    UNROLL for (int i = 0; i < VEC; i++) y[i] *= up[i];
    place.store(p.y, y);
#else
    Vec<T, VEC> dy = place.load(p.dy);
    f32 dgate[VEC], dup[VEC];
    UNROLL for (int i = 0; i < VEC; i++) {
        Activation f = ACTIVATION(gate[i]);
        dgate[i] = dy[i] * (up[i] * f.slope);
        dup[i] = dy[i] * f.value;
    }
    place.store(p.dgate, dgate);
    place.store(p.dup, dup);
#endif
}
