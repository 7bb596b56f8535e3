// Reductions as a tree in workgroup memory, for adapters without subgroups.

var<workgroup> mail: array<vec3f, THREADS>;

fn team_reduce(own: vec3f, count: u32, takes_max: bool) -> vec3f {
    workgroupBarrier();
    mail[thread] = own;
    workgroupBarrier();
    // Turns: 10
    for (var gap = TEAM / 2u; gap > 0u; gap /= 2u) {
        if member() < gap { mail[thread] = combine(mail[thread], mail[thread + gap], takes_max); }
        workgroupBarrier();
    }
    return mail[thread - member()];
}
