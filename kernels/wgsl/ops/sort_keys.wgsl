// Some steps of a bitonic sort of pairs of words. Every comparison puts the lesser first, so the count need not be
// a power of two. The host joins steps only while each workgroup stays within its own keys.
//
// Imports: prelude
// Host: THREADS, p.gap, p.merged, p.steps, keys

fn key_at(i: u32) -> vec2u { return vec2(bits_keys(i, 0u), bits_keys(i, 1u)); }

fn set_key(i: u32, key: vec2u) {
    set_bits_keys(i, 0u, key.x);
    set_bits_keys(i, 1u, key.y);
}

fn run(workgroup: u32) {
    let pair = workgroup * THREADS + thread;
    var merged = p.merged;
    var gap = p.gap;
    for (var i = 0u; i < p.steps; i++) {
        let low = pair / gap * 2u * gap + pair % gap;
        // The first step of a merge meets the second half back to front.
        let high = select(low + gap, low ^ (2u * gap - 1u), 2u * gap == merged);
        if high < keys.rows {
            let a = key_at(low);
            let b = key_at(high);
            if a.x > b.x || (a.x == b.x && a.y > b.y) {
                set_key(low, b);
                set_key(high, a);
            }
        }
        storageBarrier();
        if gap == 1u {
            gap = merged;
            merged *= 2u;
        } else {
            gap /= 2u;
        }
    }
}
