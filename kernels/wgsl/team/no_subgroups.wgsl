// Teams on an adapter without subgroups.
//
// Imports: main, team/memory

fn team_reduce(own: vec3f, count: u32, takes_max: bool) -> vec3f { return reduce_in_memory(own, takes_max); }
