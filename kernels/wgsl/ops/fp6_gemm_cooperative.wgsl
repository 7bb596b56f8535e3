// For many rows of f16. A thread decodes one row of a cell to f16, times its block scale. Where that is not exact,
// `fp6_gemm_tiles.wgsl` multiplies again.
//
// Imports: ops/cooperative, ops/fp6_decode
// Host: p.n, bias, scales, x, y

// The row of the weight in the tile, and the first term of its cell.
fn own_spot() -> vec2u { return vec2(thread / 2u, thread % 2u * 16u); }

fn fetch_operands(top: u32, left: u32, first: u32) -> Fetched {
    var fetched: Fetched;
    for (var item = 0u; item < 4u; item++) {
        let i = spot_of(item, true) + vec2(top, first);
        fetched.a[item] = fetch_x(i.x, i.y);
    }
    let own = own_spot() + vec2(left, first);
    for (var word = 0u; word < 3u; word++) {
        fetched.b[word] = fetch_packed(own.x / 4u * 3u + word, own.y / 4u);
    }
    fetched.b[3] = vec4(127u);
    if has_scales_at(own.x / 4u, first / 32u) { fetched.b[3] = scales_of(own.x / 4u, first / 32u); }
    return fetched;
}

fn own_lane(rows: vec4u) -> u32 {
    let pair = select(rows.xy, rows.zw, (thread & 4u) != 0u);
    return select(pair.x, pair.y, (thread & 2u) != 0u);
}

fn stage_operands(fetched: Fetched, stage: u32) {
    let runs = runs_in(vec4(own_lane(fetched.b[0])), vec4(own_lane(fetched.b[1])), vec4(own_lane(fetched.b[2])));
    let factor = F16_CORRECTION * bitcast<f32>(min(own_lane(fetched.b[3]), GREATEST_F16_SCALE) << 23u);
    for (var item = 0u; item < 4u; item++) {
        a_tiles[place_of(stage, spot_of(item, true), true)] = as_halves(fetched.a[item]);
        b_tiles[place_of(stage, own_spot(), true) + item] = vec4<f16>(decode(runs[item].x) * factor);
    }
}

fn finish_results(row: u32, column: u32, sums: vec4f) {
    var result = sums;
    for (var lane = 0u; lane < 4u; lane++) {
        let channel = min(column + lane, p.n - 1u);
        result[lane] = sums[lane] * select(1.0, get_scales(channel, 0u), HAS_SCALES) + get_bias(channel, 0u);
    }
    store_y(row, column, result);
}
