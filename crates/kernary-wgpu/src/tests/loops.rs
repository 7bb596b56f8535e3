//! No thread's loops take more iterations than lavapipe allows, however large the problem.
//!
//! Iterations are added up over a shader's calls and branches, as lavapipe counts them: it runs both sides of a
//! branch, and passes once through a loop that no thread enters.

use std::collections::BTreeSet;
use std::sync::Mutex;

use kernary_core::DType::{self, Bf16, E3m2, F32, I32, I64, U8};
use kernary_core::ops::*;
use kernary_core::{Call, Error, Layout, Result, Target};
use naga::{Block, Expression, Function, Handle, Literal, Module, Statement};
use wgpu::{Features, Limits};

use super::{inspecting, op_files};
use crate::capabilities::{Capabilities, MAX_ITERATIONS};
use crate::dispatch::Dispatch;
use crate::params::Param;
use crate::shader;

static COUNTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// The most iterations of the loop at `line`, as a range and a step in WGSL.
fn bound<'a>(above: &'a str, line: &'a str) -> Option<[&'a str; 2]> {
    if let Some(iterations) = above.trim().strip_prefix("// Iterations: ") {
        let quotient = || iterations.strip_prefix("div_ceil(")?.strip_suffix(')')?.split_once(", ");
        return Some(quotient().unwrap_or((iterations, "1u")).into());
    }
    let (counter, rest) = line.trim().strip_prefix("for (var ")?.split_once(" = ")?;
    let (condition, update) = rest.split_once("; ")?.1.split_once(") {")?.0.split_once("; ")?;
    let end = condition.strip_prefix(counter)?.strip_prefix(" < ")?;
    let end = if rest.starts_with("chunk.column") { "CHUNK" } else { end };
    let update = update.strip_prefix(counter)?;
    Some([end, if update == "++" { "1u" } else { update.strip_prefix(" += ")? }])
}

/// `source` with the constants `range_LINE` and `step_LINE` for each loop, which naga then evaluates.
fn with_bounds(dispatch: &Dispatch, source: &str) -> String {
    let (lines, mut bounds) = (Vec::from_iter(source.lines()), String::new());
    for (number, pair) in (2..).zip(lines.windows(2)) {
        if ["for ", "while ", "loop "].iter().any(|start| pair[1].trim().starts_with(start)) {
            let Some([range, step]) = bound(pair[0], pair[1]) else {
                panic!("give the iterations of {}", pair[1])
            };
            bounds += &format!("const range_{number} = u32({range});\nconst step_{number} = u32({step});\n");
        }
    }
    let longest_segment = dispatch.segments.iter().map(|segment| segment.len).max();
    let mut sizes = vec![("longest_segment".to_owned(), longest_segment.unwrap_or(0))];
    for tensor in &dispatch.tensors {
        let (rows, width) = tensor.matrix.map_or((0, 0), |matrix| (matrix.rows, matrix.width));
        sizes.extend([(format!("{}.rows", tensor.name), rows), (format!("{}.width", tensor.name), width)]);
    }
    for (name, param) in &dispatch.params {
        sizes.extend(if let Param::Count(count) = param {
            Some((format!("p.{name}"), *count))
        } else {
            None
        });
    }
    // One name may hold another.
    sizes.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
    source.to_owned()
        + &sizes.iter().fold(bounds, |text, (name, size)| text.replace(name, &format!("{size}u")))
}

/// The iterations of some code if a thread runs it, and if none does.
#[derive(Clone, Copy, Default)]
struct Iterations {
    active: usize,
    idle: usize,
}

struct Counter<'a> {
    module: &'a Module,
    source: &'a str,
}

impl Counter<'_> {
    fn literal(&self, expression: &Expression) -> Option<Literal> {
        match *expression {
            Expression::Literal(literal) => Some(literal),
            Expression::Constant(constant) => self.value_of(constant),
            _ => None,
        }
    }

    fn value_of(&self, constant: Handle<naga::Constant>) -> Option<Literal> {
        self.literal(&self.module.global_expressions[self.module.constants[constant].init])
    }

    fn number(&self, name: String) -> usize {
        let found = self.module.constants.iter().find(|(_, constant)| constant.name.as_ref() == Some(&name));
        match found.and_then(|(constant, _)| self.value_of(constant)) {
            Some(Literal::U32(value)) => value as usize,
            _ => panic!("a loop must start its line, so that it has a {name}"),
        }
    }

    /// Adds the iterations of `block` to `sum`, and tells whether it always returns.
    fn add(&self, function: &Function, block: &Block, sum: &mut Iterations) -> bool {
        block.span_iter().any(|(statement, span)| {
            let mut add_all = |blocks: &[&Block]| {
                blocks.iter().for_each(|block| _ = self.add(function, block, sum));
                false
            };
            match statement {
                Statement::Return { .. } => true,
                Statement::Block(inner) => self.add(function, inner, sum),
                Statement::If { condition, accept, reject } => {
                    match self.literal(&function.expressions[*condition]) {
                        Some(Literal::Bool(holds)) => {
                            self.add(function, if holds { accept } else { reject }, sum)
                        }
                        _ => add_all(&[accept, reject]),
                    }
                }
                Statement::Switch { cases, .. } => {
                    add_all(&Vec::from_iter(cases.iter().map(|case| &case.body)))
                }
                Statement::Call { function, .. } => {
                    let callee = &self.module.functions[*function];
                    self.add(callee, &callee.body, sum);
                    false
                }
                Statement::Loop { body, continuing, .. } => {
                    let mut pass = Iterations { active: 1, idle: 1 };
                    [body, continuing].iter().for_each(|block| _ = self.add(function, block, &mut pass));
                    let line = span.location(self.source).line_number;
                    let iterations =
                        self.number(format!("range_{line}")).div_ceil(self.number(format!("step_{line}")));
                    sum.active += iterations * pass.active + pass.idle;
                    sum.idle += pass.idle;
                    false
                }
                _ => false,
            }
        })
    }
}

fn hold_to_the_bound(dispatch: &Dispatch, source: &str, _: &Capabilities) -> Result<()> {
    let source = &with_bounds(dispatch, source);
    if COUNTED.lock().unwrap().contains(source) {
        return Ok(());
    }
    let module = &shader::parse(dispatch.name(), source)?;
    let (main, mut iterations) = (&module.entry_points[0].function, Iterations::default());
    Counter { module, source }.add(main, &main.body, &mut iterations);
    if iterations.active > MAX_ITERATIONS {
        return Err(Error::compile(
            dispatch.name(),
            format!("a thread may take {} iterations", iterations.active),
        ));
    }
    COUNTED.lock().unwrap().insert(source.clone());
    Ok(())
}

/// An adapter that refuses nothing for its size.
fn roomy(features: Features, threads: u32) -> Capabilities {
    let limits = Limits {
        max_buffer_size: 1 << 40,
        max_storage_buffer_binding_size: 1 << 31,
        max_compute_invocations_per_workgroup: threads,
        max_compute_workgroup_size_x: threads,
        ..Limits::defaults()
    };
    Capabilities::new(&limits, features)
}

fn dense(dtype: DType, shape: &[usize]) -> Layout {
    Layout::new(dtype, shape).unwrap()
}

/// Calls of the ops on rows, with every option that adds to a loop.
fn row_calls(shape @ [rows, width]: [usize; 2]) -> Vec<Call<'static>> {
    let (x, per_column, one) = (dense(Bf16, &shape), dense(Bf16, &[width]), dense(F32, &[]));
    let (labels, codes) = (dense(I32, &[rows]), dense(E3m2, &shape));
    let loss = CrossEntropy::new(x, labels, one).dlogits(x).class_weight(per_column).label_smoothing(0.1);
    let norm_backward = || {
        let norm = AddLayerNormBackward::new(x, x, x).dsum(x).dx(x).weight(per_column);
        Call::from(norm.dweight(per_column).dbias(per_column))
    };
    let [wide, tall] = [[1, 1, rows * width], [rows, 1, 1]].map(|shape| dense(Bf16, &shape));
    let per_channel = dense(Bf16, &[1]);
    let group_norm =
        |x| GroupNormBackward::new(x, x, 1, x).weight(per_channel).dweight(per_channel).dbias(per_channel);
    vec![
        AddLayerNorm::new(x, x, x, x).weight(per_column).bias(per_column).into(),
        norm_backward(),
        group_norm(wide).into(),
        group_norm(tall).into(),
        Softmax::new(x, x).into(),
        SoftmaxBackward::new(x, x, x).into(),
        Call::from(loss).output(cross_entropy::GRADIENT_UNIT, one),
        Jsd::new(x, x, one).labels(labels).dx(x).into(),
        Call::from(Softmax::new(x, x)).using("softmax/formula"),
        norm_backward().using("add_layer_norm_backward/formula"),
        Fp6Quantize::new(x, codes, dense(F32, &[rows])).into(),
        Fp6Quantize::block_scaled(x, codes, dense(U8, &[rows, width.div_ceil(32)])).into(),
        KeptRows::new(labels, labels, dense(I64, &[rows]), labels).into(),
    ]
}

fn other_calls(target: &Target, long: usize) -> Vec<Call<'static>> {
    let (a, b, c) = (dense(Bf16, &[4, long]), dense(Bf16, &[long, 4]), dense(Bf16, &[4, 4]));
    let (codes, block_scales) = (dense(E3m2, &[4, long]), dense(U8, &[4, long.div_ceil(32)]));
    let packed = Fp6Pack::block_scaled_layout(target, codes).unwrap();
    let (dy, list) = (dense(Bf16, &[1 << 19, 4 + long % 2]), [dense(F32, &[u32::MAX as usize])]);
    let (indices, step) = (dense(I32, &[1 << 19]), dense(I64, &[]));
    vec![
        Gemm::new(a, b, c).into(),
        Gemm::new(a, Layout::strided(Bf16, &[long, 4], &[1, long]).unwrap(), c).into(),
        Call::from(Gemm::new(a, b, c)).using("gemm/tiled"),
        Fp6Gemm::block_scaled(a, packed, c).into(),
        Call::from(Fp6Gemm::block_scaled(a, packed, c)).using("fp6_gemm/tiled"),
        Fp6Pack::new(codes, packed).block_scales(block_scales).into(),
        Fp6Unpack::new(packed, codes).block_scales(block_scales).into(),
        Embedding::new(c, dense(I32, &[4 * long]), dense(Bf16, &[4 * long, 4])).into(),
        EmbeddingBackward::new(dy, indices, dy).into(),
        GatherSum::new(c, dense(I32, &[4, 1 << 13]), c).into(),
        GroupedOuter::new(
            dy,
            dy,
            dense(I32, &[1 << 14]),
            dense(Bf16, &[1 << 14, dy.shape()[1], dy.shape()[1]]),
        )
        .into(),
        Lamb::new(list, list, list, list, step).into(),
        AdamW::new(list, list, list, list, step).into(),
    ]
}

fn generation_calls(target: &Target) -> Vec<Call<'static>> {
    let heads = |len, dim| dense(Bf16, &[1, 1, len, dim]);
    let attend = |[queries, keys, dim]: [usize; 3]| {
        let (q, k, lse, sink) =
            (heads(queries, dim), heads(keys, dim), dense(F32, &[1, 1, queries]), dense(F32, &[1]));
        [
            Call::from(Attention::new(q, k, k, q).sinks(sink)),
            AttentionBackward::new(q, k, k, q, lse, q, q, k, k).sinks(sink).dsinks(sink).into(),
        ]
    };
    let (logits, token) = (dense(Bf16, &[1, (1 << 18) + 1]), dense(I32, &[1]));
    let (x, y) = (dense(DType::F16, &[64, 32767]), dense(DType::F16, &[64, 64]));
    let packed = Fp6Pack::block_scaled_layout(target, dense(E3m2, &[64, 32767])).unwrap();
    let others = [
        Sample::new(logits, token, token).top_k(5).top_p(0.5).into(),
        TopK::new(logits, dense(I32, &[1, 256])).into(),
        Gemm::new(x, dense(DType::F16, &[32767, 64]), y).into(),
        Fp6Gemm::block_scaled(x, packed, y).into(),
    ];
    [[1, 1 << 20, 255], [1 << 20, 8, 7]].into_iter().flat_map(attend).chain(others).collect()
}

#[test]
fn no_thread_passes_the_bound() {
    static REACHED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let inspect = |dispatch: &Dispatch, source: &str, capabilities: &Capabilities| {
        REACHED.lock().unwrap().extend(shader::files(dispatch, capabilities).iter().map(|file| file.name));
        hold_to_the_bound(dispatch, source, capabilities)
    };
    // Each would take over 65535 iterations uncut. Unaligned rows take the most.
    let shapes = [[1, 1 << 28], [3, (1 << 24) + 1], [1 << 25, 7], [1 << 15, 8191], [1 << 14, 16385]];
    let all = Features::SUBGROUP | Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
    for (features, threads) in [(Features::empty(), 256), (all, 1024)] {
        let target = inspecting(roomy(features, threads), inspect);
        let others = [1 << 23, (1 << 23) + 1].into_iter().flat_map(|long| other_calls(&target, long));
        for call in shapes.into_iter().flat_map(row_calls).chain(others).chain(generation_calls(&target)) {
            let problem = format!("{:?}", call.problem());
            target.compile(call).unwrap_or_else(|error| panic!("{problem}: {error}"));
        }
    }
    let reached = REACHED.lock().unwrap();
    for (name, text) in op_files() {
        let is_loop =
            |line: &str| ["for (", "while ", "loop {"].iter().any(|start| line.trim().starts_with(start));
        let is_constant = |line| bound("", line).is_some_and(|[end, _]| !end.contains('.'));
        let has_loop = text.lines().any(|line| is_loop(line) && !is_constant(line));
        assert!(!has_loop || reached.contains(&*name), "no huge problem reaches the loops of {name}");
    }
}

#[test]
fn uncut_work_is_caught() {
    let target =
        inspecting(Capabilities { iterations: 1 << 30, ..roomy(Features::empty(), 256) }, hold_to_the_bound);
    let (a, b, c) = (dense(F32, &[4, 250_001]), dense(F32, &[250_001, 7]), dense(F32, &[4, 7]));
    let error = target.compile(Gemm::new(a, b, c)).unwrap_err();
    assert!(error.to_string().contains("a thread may take"), "{error}");
}
