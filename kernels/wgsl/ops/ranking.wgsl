// Finding the greatest values of a row. A workgroup takes a row, and a thread every THREADS-th column.
//
// Imports: prelude
// Host: THREADS, x

// The loads that a thread has in flight.
const AT_ONCE = 16u;

var<workgroup> entries: array<vec2u, THREADS>;

// Keys are in the order of their values, with NaN last. None is 0.
fn key_of(value: f32) -> u32 {
    let bits = to_bits(vec4(value)).x;
    return select(select(bits | SIGN_BIT, ~bits, bits > SIGN_BIT), ~0u, (bits & ~SIGN_BIT) > INFINITY_BITS);
}

// An entry is a key and its column's complement, so that the leftmost of equals is the greatest. Zeros are no entry.
fn is_above(a: vec2u, b: vec2u) -> bool { return (a.x > b.x) | ((a.x == b.x) & (a.y > b.y)); }
fn entry_at(row: u32, column: u32) -> vec2u { return vec2(key_of(get_x(row, column)), ~column); }

fn greatest_of_thread(row: u32) -> vec2u {
    var best = vec2u();
    for (var first = thread; first < x.width; first += AT_ONCE * THREADS) {
        for (var i = 0u; i < AT_ONCE; i++) {
            let column = first + i * THREADS;
            let entry = entry_at(row, min(column, x.width - 1u));
            best = select(best, entry, (column < x.width) & is_above(entry, best));
        }
    }
    return best;
}

fn greatest_of_all(own: vec2u) -> vec2u {
    workgroupBarrier();
    entries[thread] = own;
    workgroupBarrier();
    // Iterations: 8
    for (var gap = THREADS / 2u; gap > 0u; gap /= 2u) {
        if thread < gap && is_above(entries[thread + gap], entries[thread]) { entries[thread] = entries[thread + gap]; }
        workgroupBarrier();
    }
    return entries[0];
}
