//! Old, damaged and ill-fitting state files.

use std::collections::HashMap;
use std::fs;

use kernary::DType::{Bf16, F16, F32};
use kernary::optim::{AdamW, AdamWConfig, Lamb, LambConfig};
use safetensors::SafeTensors;

use crate::lamb::{MIXED, mixed};
use crate::support::{assert_close, device, saved, scratch_file};

/// The file as the safetensors crate writes it again, with `from` replaced in its metadata.
fn edited(file: &[u8], key: &str, from: &str, to: &str) -> Vec<u8> {
    let mut notes: HashMap<_, _> = SafeTensors::read_metadata(file).unwrap().1.metadata().clone().unwrap();
    assert!(notes[key].contains(from));
    notes.insert(key.into(), notes[key].replacen(from, to, 1));
    safetensors::serialize(SafeTensors::deserialize(file).unwrap().tensors(), Some(notes)).unwrap()
}

fn with_count(file: &[u8], name: &str, count: i64) -> Vec<u8> {
    let (header_bytes, header) = SafeTensors::read_metadata(file).unwrap();
    let mut file = file.to_vec();
    file[8 + header_bytes + header.info(name).unwrap().data_offsets.0..][..8]
        .copy_from_slice(&count.to_le_bytes());
    file
}

/// The file holds two steps at the start of the run that `presets_match_their_peers` checks.
#[test]
fn version_1_still_opens() {
    let (dev, (_folder, path)) = (device(), scratch_file());
    fs::write(&path, include_bytes!("../../data/v1/optimizers/lamb.safetensors")).unwrap();
    let mut params = [dev.vector(Bf16, &[2.3311353, 3.3246412]), dev.blank(F32, &[1])];
    let mut lamb = Lamb::with_groups(&dev, params.iter().zip(0..), &[LambConfig::optax(); 2]).unwrap();
    lamb.load(&path).unwrap();
    assert_eq!(lamb.configs(), [LambConfig::apex().lr(0.1), LambConfig::deepspeed()]);
    assert_eq!((lamb.step_count().unwrap(), lamb.loss_scale(), lamb.skip_non_finite()), (2, 2.0, true));
    lamb.step(&mut params, &[dev.vector(F32, &[1.2, 1.6]), dev.blank(F32, &[1])]).unwrap();
    assert_close(dev.floats(lamb.master_weight(0).unwrap())[0], 2.045407);
}

/// The values are those of the released commit, before and after its next step.
#[test]
fn adamw_of_version_1_goes_on_as_it_would_have() {
    let (dev, (_folder, path)) = (device(), scratch_file());
    fs::write(&path, include_bytes!("../../data/v1/optimizers/adamw.safetensors")).unwrap();
    let start =
        [(F32, [2.8202534, 4.0804505]), (Bf16, [0.8203125, -1.9140625]), (F16, [0.3251953, 8.0703125])];
    let mut params = start.map(|(dtype, values)| dev.vector(dtype, &values));
    let builder = AdamW::builder(&[AdamWConfig::default()]).amsgrad(true).pure_bf16(true);
    let mut adamw = builder.names(["c", "b", "a"]).build(&dev, params.iter().zip([0; 3])).unwrap();
    adamw.load(&path).unwrap();
    adamw.step(&mut params, [&dev.vector(F32, &[-0.25, 0.5]); 3]).unwrap();
    let found =
        [params[0].view(), params[1].view(), adamw.master_weight(2).unwrap()].map(|view| dev.floats(view));
    let expected = [2.7678862, 4.04375, 0.76953125, -1.9453125, 0.27537867, 8.031762];
    found.concat().into_iter().zip(expected).for_each(|(found, expected)| assert_close(found, expected));
}

#[test]
fn a_bad_file_is_named_and_changes_nothing() {
    let (dev, (folder, path)) = (device(), scratch_file());
    let (mut params, mut lamb) = mixed(&dev);
    let good = saved(&lamb, &path);
    lamb.step(&mut params, &dev.random(1, MIXED)).unwrap();
    lamb.set_loss_scale(2.0);
    let before = saved(&lamb, &path);

    let mut cases = vec![
        (edited(&good, "version", "2", "3"), "version 3"),
        (edited(&good, "version", "2", "one"), "`version`"),
        (edited(&good, "format", "lamb", "adamw"), "kernary.adamw"),
        (edited(&good, "settings", "0.999", "1.5"), "`beta2` is 1.5"),
        (edited(&good, "settings", "moments", "sometimes"), "`bias_correction`"),
        (edited(&good, "settings", "{", r#"{"nesterov":true,"#), "nesterov"),
        (edited(&good, "settings", "{", r#"{"stochastic_rounding":1,"#), "needs `pure_bf16`"),
        (edited(&good, "settings", "{", &"[".repeat(100_000)), "`settings`"),
        (edited(&good, "settings", "[0,0,1", "[0,1,1"), "parameter 1 in group 1"),
        (with_count(&good, "step.1", -1), "`step.1` is -1"),
        (with_count(&good, "steps.4", -1), "`steps.4` is -1"),
        (edited(&good, "settings", "{", r#"{"names":["a"],"#), "1 names for 6 parameters"),
        (with_count(&good, "step.0", i64::MAX), "`step.0` is 9223372036854775807"),
        ([&good[..], &[0]].concat(), "damaged"),
        (b"version https://git-lfs".to_vec(), "not a safetensors file"),
        ([&2u64.to_le_bytes()[..], b"{}"].concat(), "`format` is missing"),
    ];
    cases.extend(
        [0, 7, 8, 100, good.len() / 2, good.len() - 1].map(|len| (good[..len].to_vec(), "truncated")),
    );
    for (file, why) in cases {
        fs::write(&path, file).unwrap();
        dev.rejects(lamb.load(&path), &["lamb.safetensors", why]);
    }
    dev.rejects(lamb.load(folder.path()), &["not a regular file"]);
    dev.rejects(lamb.load(folder.path().join("absent")), &["absent"]);
    assert_eq!(saved(&lamb, &path), before);

    // Another writer's order of tensors is fine.
    fs::write(&path, edited(&good, "version", "2", "2")).unwrap();
    lamb.load(&path).unwrap();
    assert_eq!(saved(&lamb, &path), good);
}

#[test]
fn a_file_for_other_parameters_is_refused() {
    let (dev, (_folder, path)) = (device(), scratch_file());
    let made_for = |params: &[_]| Lamb::new(&dev, &dev.random(0, params), LambConfig::optax()).unwrap();
    made_for(&[(F32, 2), (Bf16, 3)]).save(&path).unwrap();
    dev.rejects(made_for(&[(F32, 2)]).load(&path), &["2 parameters", "has 1"]);
    dev.rejects(made_for(&[(F32, 2), (Bf16, 4)]).load(&path), &["`m.1` is f32[3]", "f32[4]"]);
    dev.rejects(made_for(&[(Bf16, 2), (Bf16, 3)]).load(&path), &["`master.0` is missing"]);
    dev.rejects(made_for(&[(F32, 2), (F32, 3)]).load(&path), &["holds `master.1`"]);
}

#[test]
fn a_file_for_another_optimizer_or_other_options_is_refused() {
    let (dev, (_folder, path)) = (device(), scratch_file());
    let (param, builder) = (dev.blank(Bf16, &[3]), AdamW::builder(&[AdamWConfig::default()]));
    let made_with = |pure_bf16, amsgrad| {
        builder.clone().pure_bf16(pure_bf16).amsgrad(amsgrad).build(&dev, [(&param, 0)]).unwrap()
    };
    Lamb::new(&dev, [&param], LambConfig::optax()).unwrap().save(&path).unwrap();
    dev.rejects(made_with(false, false).load(&path), &["is \"kernary.lamb\"", "must be \"kernary.adamw\""]);
    made_with(true, false).save(&path).unwrap();
    dev.rejects(made_with(false, false).load(&path), &["saved with `pure_bf16` true"]);
    dev.rejects(made_with(true, true).load(&path), &["saved with `amsgrad` false"]);
}

#[test]
fn a_failed_save_keeps_the_old_file() {
    let (dev, (folder, path)) = (device(), scratch_file());
    let (_, mut lamb) = mixed(&dev);
    let old = saved(&lamb, &path);
    dev.rejects(lamb.save(folder.path()), &["not a regular file"]);
    dev.rejects(lamb.save(folder.path().join("absent/state")), &["absent", "cannot be written"]);

    // A fault from earlier work surfaces once the file is half written.
    let (table, index) = (dev.blank(F32, &[1, 1]), dev.upload(&[9i32], &[1]).unwrap());
    dev.run(kernary::ops::Embedding::new(&table, &index, &mut dev.blank(F32, &[1, 1]))).unwrap();
    dev.rejects(lamb.save(&path), &["embedding"]);
    lamb.configs_mut()[0].eps = f64::NAN;
    dev.rejects(lamb.save(&path), &["`eps` is NaN"]);

    assert_eq!(fs::read(&path).unwrap(), old);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
