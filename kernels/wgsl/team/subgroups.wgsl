// Reductions within subgroups of any size from 4, then through workgroup memory if a team has several.

var<private> subgroup_size: u32;
// Reductions alternate between two sets of three boxes, so that one barrier each is enough.
var<private> first_box: u32;
var<workgroup> mail: array<array<f32, THREADS / 4u>, 6>;

// Threads are numbered by their subgroups, which need not follow the local index.
@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    subgroup_size = size;
    thread = subgroup * size + lane;
    start(id, grid);
}

fn post(box: u32, own: f32, takes_max: bool) -> f32 {
    var x = own;
    if TEAM < subgroup_size {
        for (var gap = 1u; gap < TEAM; gap *= 2u) { x = combine(x, subgroupShuffleXor(x, gap), takes_max); }
        return x;
    }
    if takes_max { x = subgroupMax(x); } else { x = subgroupAdd(x); }
    if TEAM > subgroup_size && thread % subgroup_size == 0u { mail[first_box + box][thread / subgroup_size] = x; }
    return x;
}

fn collect(box: u32, takes_max: bool) -> f32 {
    let subgroups = TEAM / subgroup_size;
    let first = thread / TEAM * subgroups;
    var x = mail[first_box + box][first];
    for (var i = 1u; i < subgroups; i++) { x = combine(x, mail[first_box + box][first + i], takes_max); }
    return x;
}

fn team_reduce(own: f32, takes_max: bool) -> f32 {
    var x = post(0u, own, takes_max);
    if TEAM > subgroup_size {
        workgroupBarrier();
        x = collect(0u, takes_max);
        first_box = 3u - first_box;
    }
    return x;
}

fn team_sum(own: f32) -> f32 { return team_reduce(own, false); }
fn team_max(own: f32) -> f32 { return team_reduce(own, true); }

fn team_sums(own: vec3f) -> vec3f {
    var x = vec3(post(0u, own.x, false), post(1u, own.y, false), post(2u, own.z, false));
    if TEAM > subgroup_size {
        workgroupBarrier();
        x = vec3(collect(0u, false), collect(1u, false), collect(2u, false));
        first_box = 3u - first_box;
    }
    return x;
}
