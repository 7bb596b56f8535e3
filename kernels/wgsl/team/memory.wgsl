// Reductions as a tree in workgroup memory.

var<workgroup> mail: array<vec3f, THREADS>;

fn reduce_in_memory(own: vec3f, takes_max: bool) -> vec3f {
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
