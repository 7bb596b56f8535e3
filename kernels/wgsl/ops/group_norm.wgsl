// GroupNorm, or with `dy` its dx. A row is a channel of a sample. A team owns a group's rows, and reads them once
// for each step, mostly from cache. Spans count quads.
//
// Imports: team/span_reductions
// Host: TEAM, p.eps, p.first_group, p.group_channels, p.groups, p.stage, bias, dx, dy, statistics, weight, x, y

struct Spot {
    row: u32,
    column: u32,
    channel: u32,
}

fn spot_of(group: u32, quad: u32) -> Spot {
    let quads_in_row = div_ceil(x.width, 4u);
    let inner = quad / quads_in_row;
    let channel = (p.first_group + group) % p.groups * p.group_channels + inner;
    return Spot(group * p.group_channels + inner, quad % quads_in_row * 4u, channel);
}

fn gain(at: Spot) -> f32 { return select(1.0, get_weight(at.channel, 0u), HAS_WEIGHT); }

fn run(workgroup: u32) {
    let group = enter_span(team_number(workgroup));
    let exists = group < x.rows / p.group_channels;
    let quads = select(0u, p.group_channels * div_ceil(x.width, 4u), exists);
    let count = f32(p.group_channels * x.width);

    var sum = 0.0;
    // Iterations: div_ceil(p.span_len, TEAM)
    for (var quad = span_start() + member(); quad < span_end(quads, p.stage == 0u); quad += TEAM) {
        let at = spot_of(group, quad);
        sum += sum_of(load_x(at.row, at.column));
    }
    let mean = row_sum(group, 0u, sum) / count;

    var sums = vec3f();
    // Iterations: div_ceil(p.span_len, TEAM)
    for (var quad = span_start() + member(); quad < span_end(quads, p.stage == 1u); quad += TEAM) {
        let at = spot_of(group, quad);
        let c = select(ZEROS, fenced(load_x(at.row, at.column) - mean), in_row(at.column, x.width));
        let a = load_dy(at.row, at.column) * gain(at);
        sums += vec3(dot(c, c), dot(a, c), sum_of(a));
    }
    let means = row_sums(group, 1u, sums) / count;
    let rho = inverseSqrt(means.x + p.eps);
    if exists && member() == 0u && speaks_for_row() {
        set_statistics(group, 0u, mean);
        set_statistics(group, 1u, rho);
    }

    // Iterations: div_ceil(p.span_len, TEAM)
    for (var quad = span_start() + member(); quad < span_end(quads, p.stage == LAST_STAGE); quad += TEAM) {
        let at = spot_of(group, quad);
        let unit = fenced(load_x(at.row, at.column) - mean) * rho;
        let a = load_dy(at.row, at.column) * gain(at);
        store_y(at.row, at.column, unit * gain(at) + get_bias(at.channel, 0u));
        store_dx(at.row, at.column, rho * (a - means.z - unit * fenced_scalar(means.y * rho)));
    }
}
