// What both passes of cross-entropy know of labels and factors.
//
// Imports: prelude
// Host: p.classes, p.ignore_index, dloss

// The columns of `factors`: what a row's loss and z-loss are multiplied by, and its gradient on top of that.
const LOSS_SHARE = 0u;
const Z_SHARE = 1u;
const GRADIENT_FACTOR = 2u;

fn is_ignored(label: vec2u) -> bool { return all(label == p.ignore_index); }
fn is_kept(label: vec2u) -> bool { return !is_ignored(label) && is_below(label, p.classes); }

fn upstream_of(row: u32) -> f32 {
    if !HAS_DLOSS { return 1.0; }
    return get_dloss(min(row, dloss.rows - 1u), 0u);
}
