// Tries what WGSL leaves to the adapter. Operands come from memory, so that the compiler knows none of them, and
// results replace them.
//
// Host: p.first_word

@group(0) @binding(0) var<storage, read_write> words: array<u32>;

fn get_float(i: u32) -> f32 { return bitcast<f32>(words[i]); }
fn set_float(i: u32, value: f32) { words[i] = bitcast<u32>(value); }

// A case is four words: two f32, an f16, and a pair of f16.
@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) id: vec3u) {
    let at = p.first_word + 4u * id.x;
    let a = get_float(at);
    let b = get_float(at + 1u);
    set_float(at, a + b);
    set_float(at + 1u, a * b);
    set_float(at + 2u, unpack2x16float(words[at + 2u]).x);
    // A product may take its f16 operand by another path.
    let pair = unpack2x16float(words[at + 3u]);
    set_float(at + 3u, pair.x * pair.y);
}
