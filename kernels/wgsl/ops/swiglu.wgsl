// y = silu(gate) · up, or its gradients. Limited by memory bandwidth.
//
// Imports: grid
// Host: ITEMS, dgate, dup, dy, gate, up, y

fn run(workgroup: u32) {
    var gates: array<vec4u, ITEMS>;
    var ups: array<vec4u, ITEMS>;
    var dys: array<vec4u, ITEMS>;
    for (var item = 0u; item < ITEMS; item++) {
        let at = place_of(workgroup, item);
        gates[item] = fetch_gate(at.row, at.column);
        ups[item] = fetch_up(at.row, at.column);
        dys[item] = fetch_dy(at.row, at.column);
    }
    for (var item = 0u; item < ITEMS; item++) {
        let at = place_of(workgroup, item);
        // σ and 1 − σ both come from exp(−|a|), which cannot overflow.
        let a = unpack_as_gate(gates[item]);
        let e = exp(-min(abs(a), vec4(200.0)));
        let large = 1.0 / (1.0 + e);
        let sigmoid = select(e * large, large, a >= ZEROS);
        let slope = sigmoid * (1.0 + select(large, e * large, a >= ZEROS) * a);
        let multiplier = unpack_as_up(ups[item]);
        let upstream = unpack_as_dy(dys[item]);
        store_y(at.row, at.column, round_as_y(a * sigmoid) * multiplier);
        store_dgate(at.row, at.column, upstream * fenced(multiplier * slope));
        store_dup(at.row, at.column, upstream * (a * sigmoid));
    }
}
