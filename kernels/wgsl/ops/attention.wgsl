// A pass of attention. A workgroup owns four rows, queries or with OWNS_KEYS keys, and a split of the others. Each
// thread weighs one other row against the four. Then the threads, by columns and shares of those rows, add them up by
// weight. `first` is `q` or `k`, and `second` is `dy` or `v`. Limited by reading the others from cache.
// With only one split it writes the results, and otherwise `partials`.
//
// Imports: math, ops/attention_result
// Host: ALIGNED, DIFFERENTIATES, QUADS, THREADS, p.scale, p.softcap, p.split_len, p.splits, other_first, other_second
// Host: own_first, own_second, partials, statistics

// The loads that a thread has in flight.
const AT_ONCE = select(1u, min(QUADS, 8u), ALIGNED);
const SHARES = THREADS / QUADS;
const SHARE_LEN = (THREADS + SHARES - 1u) / SHARES;

// For each quad of columns, that of each own row.
var<workgroup> own_rows: array<array<mat4x4f, QUADS>, 2>;
// A value for each own row from each thread.
var<workgroup> mail: array<vec4f, THREADS>;
var<workgroup> span: vec2u;
var<private> unit: u32;
var<private> origins: vec4u;

fn count_of(is_key: bool) -> u32 { return select(p.group * p.queries, p.keys, is_key); }

fn start_of(tensor: u32, is_key: bool, row: u32) -> u32 {
    let clamped = min(row, count_of(is_key) - 1u);
    if is_key { return origins[tensor] + start_of_key(p.strides[tensor], unit, clamped); }
    return origins[tensor] + start_of_query(p.strides[tensor], unit, clamped);
}

fn fetch_other(is_second: bool, row: u32, quad: u32) -> vec4u {
    if is_second {
        other_second.start = start_of(3u, !OWNS_KEYS, row);
        return fetch_other_second(0u, 4u * quad);
    }
    other_first.start = start_of(2u, !OWNS_KEYS, row);
    return fetch_other_first(0u, 4u * quad);
}

fn products(is_second: bool, other: u32) -> vec4f {
    var sums = ZEROS;
    // Iterations: div_ceil(QUADS, AT_ONCE)
    for (var first = 0u; first < QUADS; first += AT_ONCE) {
        var fetched: array<vec4u, AT_ONCE>;
        for (var i = 0u; i < AT_ONCE; i++) {
            fetched[i] = fetch_other(is_second, other, first + i);
        }
        for (var i = 0u; i < AT_ONCE; i++) {
            // Past the end it is zeros.
            sums += unpack_as_other_first(fetched[i]) * own_rows[u32(is_second)][min(first + i, QUADS - 1u)];
        }
    }
    return sums;
}

fn reduce(own: vec4f, takes_max: bool) -> vec4f {
    workgroupBarrier();
    mail[thread] = own;
    workgroupBarrier();
    // Iterations: 8
    for (var gap = THREADS / 2u; gap > 0u; gap /= 2u) {
        if thread < gap {
            mail[thread] = select(mail[thread] + mail[thread + gap], max(mail[thread], mail[thread + gap]), takes_max);
        }
        workgroupBarrier();
    }
    return mail[0];
}

// The keys that a row of queries sees, and in the backward pass its `lse` and `y · dy`.
fn query_at(row: u32) -> vec4u {
    if IS_FORWARD { return vec4(visible(unit, row), 0u, 0u); }
    if row >= count_of(false) { return vec4u(); }
    return fetch_statistics(unit * count_of(false) + row, 0u);
}

fn run(workgroup: u32) {
    let count = count_of(OWNS_KEYS);
    let split = workgroup % p.splits;
    let top = workgroup / p.splits % div_ceil(count, 4u) * 4u;
    unit = workgroup / p.splits / div_ceil(count, 4u);
    origins = vec4(own_first.start, own_second.start, other_first.start, other_second.start);
    if thread < 4u * QUADS {
        own_first.start = start_of(0u, OWNS_KEYS, top + thread / QUADS);
        own_second.start = start_of(1u, OWNS_KEYS, top + thread / QUADS);
        own_rows[0][thread % QUADS][thread / QUADS] = load_own_first(0u, thread % QUADS * 4u);
        if DIFFERENTIATES { own_rows[1][thread % QUADS][thread / QUADS] = load_own_second(0u, thread % QUADS * 4u); }
    }
    var queries: array<vec4u, 4>;
    var all = vec2(~0u, 0u);
    for (var r = 0u; r < 4u; r++) {
        if !OWNS_KEYS { queries[r] = query_at(top + r); }
        if queries[r].x < queries[r].y { all = vec2(min(all.x, queries[r].x), max(all.y, queries[r].y)); }
    }
    if OWNS_KEYS {
        let ahead = i32(p.queries) - i32(p.keys) + i32(top);
        let readers = vec2(ahead - i32(p.after), ahead + 4 + i32(p.before));
        all = vec2u(clamp(readers, vec2(0), vec2(i32(p.queries)))) * p.group;
    }
    all.x = min(all.x, all.y);
    let len = div_ceil(all.y - all.x, p.splits * THREADS) * THREADS;
    if thread == 0u { span = min(all.xx + vec2(split, split + 1u) * len, all.yy); }
    let others = workgroupUniformLoad(&span);

    var greatest = vec4(HIDDEN);
    var totals = ZEROS;
    var sums: mat4x4f;
    // Iterations: div_ceil(p.split_len, THREADS)
    for (var first = others.x; first < min(others.y, others.x + p.split_len); first += THREADS) {
        let other = first + thread;
        var is_seen = vec4<bool>();
        var lse = ZEROS;
        var y_dot_dy = ZEROS;
        for (var r = 0u; r < 4u; r++) {
            var query = queries[r];
            if OWNS_KEYS { query = query_at(other); }
            let key = select(other, top + r, OWNS_KEYS);
            is_seen[r] = query.x <= key && key < query.y && other < others.y;
            lse[r] = bitcast<f32>(query.z);
            y_dot_dy[r] = bitcast<f32>(query.w);
        }
        var weights = ZEROS;
        var scores = vec4(HIDDEN);
        if any(is_seen) {
            var scaled = products(false, other) * p.scale;
            var slopes = vec4(1.0);
            if p.softcap > 0.0 {
                let squashed = safe_tanh(scaled / p.softcap);
                scaled = squashed * p.softcap;
                slopes -= squashed * squashed;
            }
            scores = select(scores, scaled * LOG2_E, is_seen);
            if !IS_FORWARD { weights = exp2(scaled * LOG2_E - lse); }
            if DIFFERENTIATES { weights *= slopes * fenced(products(true, other) - y_dot_dy); }
        }
        if IS_FORWARD {
            let next = max(greatest, reduce(scores, true));
            let decays = select(exp2(fenced(greatest - next)), ZEROS, greatest == vec4(HIDDEN));
            greatest = next;
            weights = exp2(fenced(scores - next));
            totals = totals * decays + select(ZEROS, weights, is_seen);
            sums = mat4x4(sums[0] * decays.x, sums[1] * decays.y, sums[2] * decays.z, sums[3] * decays.w);
        }
        workgroupBarrier();
        mail[thread] = select(ZEROS, weights, is_seen);
        workgroupBarrier();
        let end = select(0u, min(THREADS, others.y - first), thread < SHARES * QUADS);
        // Iterations: div_ceil(SHARE_LEN, AT_ONCE)
        for (var start = thread / QUADS; start < end; start += AT_ONCE * SHARES) {
            var fetched: array<vec4u, AT_ONCE>;
            for (var i = 0u; i < AT_ONCE; i++) {
                fetched[i] = fetch_other(IS_FORWARD || !DIFFERENTIATES, first + start + i * SHARES, thread % QUADS);
            }
            for (var i = 0u; i < AT_ONCE; i++) {
                let row = unpack_as_other_first(fetched[i]);
                let w = select(ZEROS, mail[(start + i * SHARES) % THREADS], start + i * SHARES < end);
                sums += mat4x4(row * w.x, row * w.y, row * w.z, row * w.w);
            }
        }
    }

    if IS_FORWARD { totals = reduce(totals, false); }
    for (var r = 0u; r < 4u; r++) {
        workgroupBarrier();
        mail[thread] = sums[r];
        workgroupBarrier();
        if thread < QUADS && top + r < count {
            var sum = ZEROS;
            // Iterations: SHARES
            for (var share = 0u; share < SHARES; share++) {
                sum += mail[share * QUADS + thread];
            }
            let own = Sums(sum * select(1.0, p.scale, DIFFERENTIATES), greatest[r], totals[r]);
            if HAS_PARTIALS {
                let row = (unit * count + top + r) * p.splits + split;
                store_partials(row, 4u * thread, own.quad);
                if thread == 0u { store_partials(row, 4u * QUADS, vec4(own.top, own.total, 0.0, 0.0)); }
            } else {
                write_quad(unit, top + r, thread, joined(sums_of_sink(unit, top + r), own));
            }
        }
    }
}
