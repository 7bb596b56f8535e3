// A copy within one dtype.
//
// Imports: ops/copy

fn converted(words: vec4u) -> vec4u { return words; }
