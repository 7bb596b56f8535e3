//! The checkpoints that version 0.1 wrote.

use std::path::Path;

use kernary::checkpoint::Checkpoint;

use super::files::Folder;

#[test]
fn every_variant_gives_the_weights_that_it_gave() {
    let (folder, data) = (Folder::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("data/v1/fp6"));
    let expected = Checkpoint::open(data.join("expected.safetensors")).unwrap();
    for variant in ["e2m3-block", "e2m3-channel", "e3m2-block", "e3m2-channel", "gpt2"] {
        let checkpoint = Checkpoint::open(data.join(variant)).unwrap();
        let prefix = format!("{variant}/weights/");
        let names: Vec<_> =
            expected.entries().filter_map(|entry| entry.name().strip_prefix(&prefix)).collect();
        let in_fp6 = checkpoint.entries().filter(|entry| entry.fp6_format().is_some());
        assert!(!names.is_empty() && in_fp6.map(|entry| entry.name()).eq(names.iter().copied()), "{variant}");
        for name in names {
            let values = expected.tensor(&folder.dev, &format!("{prefix}{name}")).unwrap();
            assert_eq!(
                folder.dequantize(&checkpoint, name),
                folder.dev.floats(values.view()),
                "{variant} {name}"
            );
            assert_eq!(checkpoint.entry(name).unwrap().was_transposed(), variant == "gpt2");
        }
    }
}
