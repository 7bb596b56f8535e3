// Finding the greatest values of a row. A workgroup takes a row, and a thread every THREADS-th column.
//
// Imports: prelude
// Host: THREADS, x

var<workgroup> entries: array<vec2u, THREADS>;

// Keys are in the order of their values, with NaN last. None is 0.
fn key_of(value: f32) -> u32 {
    let bits = to_bits(vec4(value)).x;
    if (bits & ~SIGN_BIT) > INFINITY_BITS { return ~0u; }
    return select(bits | SIGN_BIT, ~bits, bits > SIGN_BIT);
}

// An entry is a key and its column's complement, so that the leftmost of equals is the greatest. Zeros are no entry.
fn is_above(a: vec2u, b: vec2u) -> bool { return a.x > b.x || (a.x == b.x && a.y > b.y); }
fn entry_at(row: u32, column: u32) -> vec2u { return vec2(key_of(get_x(row, column)), ~column); }

fn greatest_of_thread(row: u32) -> vec2u {
    var best = vec2u();
    for (var column = thread; column < x.width; column += THREADS) {
        let entry = entry_at(row, column);
        if is_above(entry, best) { best = entry; }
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
