// c = alpha · a·b + beta · c in f16. `a` and `b` are the matrices as they are stored, which may be the transposes.
//
// Imports: ops/cooperative
// Host: p.alpha, p.beta, a, b, c, device_alpha

fn fetch_operands(top: u32, left: u32, first: u32) -> Fetched {
    var fetched: Fetched;
    for (var item = 0u; item < 4u; item++) {
        let i = spot_of(item, A_TERMS_ARE_NEAR) + vec2(top, first);
        let j = spot_of(item, B_TERMS_ARE_NEAR) + vec2(left, first);
        fetched.a[item] = fetch_a(select(i.y, i.x, A_TERMS_ARE_NEAR), select(i.x, i.y, A_TERMS_ARE_NEAR));
        fetched.b[item] = fetch_b(select(j.y, j.x, B_TERMS_ARE_NEAR), select(j.x, j.y, B_TERMS_ARE_NEAR));
    }
    return fetched;
}

fn stage_operands(fetched: Fetched, stage: u32) {
    for (var item = 0u; item < 4u; item++) {
        a_tiles[place_of(stage, spot_of(item, A_TERMS_ARE_NEAR), A_TERMS_ARE_NEAR)] = as_halves(fetched.a[item]);
        b_tiles[place_of(stage, spot_of(item, B_TERMS_ARE_NEAR), B_TERMS_ARE_NEAR)] = as_halves(fetched.b[item]);
    }
}

fn finish_results(row: u32, column: u32, sums: vec4f) {
    var result = select(p.alpha, get_device_alpha(0u, 0u), HAS_DEVICE_ALPHA) * sums;
    if p.beta != 0.0 { result += p.beta * load_c(row, column); }
    store_c(row, column, result);
}
