//! Which tensors `Quantizer` takes.

use kernary::checkpoint::{Quantizer, Report};
use safetensors::Dtype;

use super::files::{CHANNEL, Folder, MX, Raw, values};

const LINEAR: [&str; 7] = [
    "bert.layer.0.attention.output.dense",
    "model.layers.0.attn.proj_out",
    "model.layers.0.mlp.gate_proj",
    "model.layers.1.experts.0.w1",
    "model.layers.1.mlp.down_proj",
    "model.layers.10.mlp.down_proj",
    "model.layers.3.q_proj.base_layer",
];
const OTHERS: [(&str, &str); 15] = [
    ("bert.embeddings.word_embeddings", "embedding"),
    ("block.0.SelfAttention.relative_attention_bias", "embedding"),
    ("embed_out", "output head"),
    ("lm_head", "output head"),
    ("model.embed_tokens", "embedding"),
    ("model.layers.0.q_norm", "norm"),
    ("model.layers.1.mlp.gate", "router"),
    ("model.layers.2.router.layer", "router"),
    ("output", "output head"),
    ("tok_emb", "embedding"),
    ("transformer.wpe", "embedding"),
    ("model.layers.3.q_proj.lora_A.default", "adapter"),
    ("model.layers.3.q_proj.oft_R.default", "adapter"),
    ("pooler.modules_to_save.default", "adapter"),
    ("wte.base_layer", "embedding"),
];

fn model() -> Folder {
    let names: Vec<_> = LINEAR
        .iter()
        .chain(OTHERS.iter().map(|(layer, _)| layer))
        .map(|layer| format!("{layer}.weight"))
        .collect();
    let mut tensors: Vec<_> = names.iter().map(|name| (name.as_str(), Raw::random(&[2, 32]))).collect();
    tensors.extend([("model.norm.weight", Raw::random(&[32])), ("table", Raw::random(&[2, 32]))]);
    let folder = Folder::new();
    folder.save("in", &tensors);
    folder
}

fn taken(report: &Report) -> Vec<&str> {
    let taken = report.tensors.iter().filter(|tensor| tensor.left.is_none());
    taken.map(|tensor| tensor.name.trim_end_matches(".weight")).collect()
}

fn reason<'r>(report: &'r Report, layer: &str) -> Option<&'r str> {
    report.tensors.iter().find(|tensor| tensor.name == format!("{layer}.weight")).unwrap().left.as_deref()
}

#[test]
fn the_defaults_take_linear_layers_alone() {
    let report = model().quantize(MX, "in", "out");
    assert_eq!(taken(&report), LINEAR);
    assert_eq!(OTHERS.map(|(layer, _)| reason(&report, layer)), OTHERS.map(|(_, why)| Some(why)));
}

#[test]
fn patterns_match_tensors_layers_and_modules() {
    let (folder, new) = (model(), || Quantizer::new(MX));
    let cases = [
        (new().include("*"), LINEAR.to_vec()),
        (new().include("**.weight").exclude("model.*"), vec![LINEAR[0]]),
        (new().include("model.layers.1"), vec![LINEAR[3], LINEAR[4]]),
        (new().include("*.down_proj").exclude("model.layers.[0-9]"), vec![LINEAR[5]]),
        (
            new().include("*lm_head*").include("*.gate.weight").include("table"),
            vec!["lm_head", OTHERS[6].0, "table"],
        ),
    ];
    for (case, (quantizer, expected)) in cases.into_iter().enumerate() {
        assert_eq!(taken(&folder.run(&quantizer, "in", &case.to_string()).unwrap()), expected);
        let checkpoint = folder.open(&case.to_string()).unwrap();
        assert_eq!(checkpoint.entries().filter_map(|entry| entry.fp6_format()).count(), expected.len());
    }
    folder.refuses(
        &new().exclude("down_proj"),
        "in",
        "out",
        &["`exclude` has \"down_proj\"", "matches no tensor"],
    );
    folder.refuses(&new().include("*").include("nope"), "in", "out", &["`include` has \"nope\""]);
    folder.refuses(&new().include("[a"), "in", "out", &["bad pattern \"[a\""]);
    folder.refuses(&new().include("lm_*"), "in", "out", &["output head", "unless \"lm_head\" is included"]);
    folder.refuses(&new().include("*").include("model.norm"), "in", "out", &["not a matrix"]);
    folder.refuses(&new().exclude("*"), "in", "out", &["no weight to quantize", "excluded"]);
}

#[test]
fn a_width_that_the_layout_cannot_hold_is_left_unless_it_is_asked_for() {
    let folder = Folder::new();
    folder.save(
        "in",
        &[
            ("a.weight", Raw::random(&[2, 32])),
            ("b.weight", Raw::random(&[2, 36])),
            ("c.weight", Raw::random(&[2, 7])),
        ],
    );
    assert_eq!(reason(&folder.quantize(MX, "in", "mx"), "b"), Some("K is 36, not a multiple of 32"));
    assert_eq!(taken(&folder.quantize(CHANNEL, "in", "channel")), ["a", "b"]);
    folder.refuses(&Quantizer::new(CHANNEL).include("c"), "in", "out", &["`c.weight`", "K is 7"]);

    folder.save("in", &[("w", Raw::random(&[2, 32])), ("w_scale", Raw::random(&[2]))]);
    folder.refuses(&Quantizer::new(MX).include("w"), "in", "out", &["has `w_scale`"]);
}

#[test]
fn conv1d_weights_are_stored_as_a_linear_layers() {
    let folder = Folder::new();
    let square = values(32 * 32);
    let transposed: Vec<_> = (0..32 * 32).map(|at| square[at % 32 * 32 + at / 32]).collect();
    let stored =
        |case: &str, values: &[f32], other: Option<[usize; 2]>| {
            let mut tensors = vec![
                ("h.c_proj.weight", Raw::floats(Dtype::F32, &[32, 32], values)),
                ("h.c_proj.bias", Raw::random(&[32])),
                ("h.up.weight", Raw::random(&[1, 32])),
            ];
            tensors.extend(other.iter().flat_map(|shape| {
                [("h.c_fc.weight", Raw::random(shape)), ("h.c_fc.bias", Raw::random(&[64]))]
            }));
            folder.save("in", &tensors);
            let report = folder.quantize(MX, "in", case);
            (report, folder.open(case).unwrap())
        };
    let (_, gpt2) = stored("gpt2", &transposed, Some([32, 64]));
    let (_, starcoder) = stored("starcoder", &square, Some([64, 32]));
    assert_eq!(folder.dequantize(&gpt2, "h.c_proj.weight"), folder.dequantize(&starcoder, "h.c_proj.weight"));
    for (checkpoint, was_transposed) in [(gpt2, true), (starcoder, false)] {
        let entry = checkpoint.entry("h.c_fc.weight").unwrap();
        assert_eq!((entry.shape(), entry.was_transposed()), (&[64, 32][..], was_transposed));
    }
    assert_eq!(reason(&stored("unknown", &square, None).0, "h.c_proj"), Some("may be transposed"));
}
