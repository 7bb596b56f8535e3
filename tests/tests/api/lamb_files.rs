//! Saving and loading `optim::Lamb`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use kernary::DType::{Bf16, F32};
use kernary::optim::{Lamb, LambConfig};
use safetensors::SafeTensors;
use tempfile::TempDir;

use crate::lamb::{MIXED, mixed};
use crate::support::{assert_close, device};

fn scratch_file() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("état lamb.safetensors");
    (folder, path)
}

fn saved(lamb: &Lamb, path: &Path) -> Vec<u8> {
    lamb.save(path).unwrap();
    fs::read(path).unwrap()
}

/// The file as the safetensors crate writes it again, with `from` replaced in its metadata.
fn edited(file: &[u8], key: &str, from: &str, to: &str) -> Vec<u8> {
    let mut notes: HashMap<_, _> = SafeTensors::read_metadata(file).unwrap().1.metadata().clone().unwrap();
    assert!(notes[key].contains(from));
    notes.insert(key.into(), notes[key].replacen(from, to, 1));
    safetensors::serialize(SafeTensors::deserialize(file).unwrap().tensors(), Some(notes)).unwrap()
}

#[test]
fn a_resumed_run_is_bit_identical() {
    let (dev, (_folder, path)) = (device(), scratch_file());
    let (mut params, mut lamb) = mixed(&dev);
    lamb.set_loss_scale(3.0);
    lamb.set_skip_non_finite(true);
    lamb.configs_mut()[0].lr = 0.1 + 0.2 / 7.0;
    (1..4).for_each(|seed| lamb.step(&mut params, &dev.random(seed, MIXED)).unwrap());
    lamb.save(&path).unwrap();

    // This optimizer has taken a step of its own, which the file must override.
    let (mut resumed_params, mut resumed) = mixed(&dev);
    let grads = dev.random(4, MIXED);
    resumed.step(&mut resumed_params, &grads).unwrap();
    for (from, to) in params.iter().zip(&mut resumed_params) {
        dev.run(kernary::ops::CopyInto::new(from, to)).unwrap();
    }
    resumed.load(&path).unwrap();
    assert_eq!((resumed.configs(), resumed.step_count().unwrap()), (lamb.configs(), 3));
    for _ in 0..3 {
        lamb.step(&mut params, &grads).unwrap();
        resumed.step(&mut resumed_params, &grads).unwrap();
    }
    assert_eq!(dev.bits(&resumed_params), dev.bits(&params));
    assert_eq!(saved(&resumed, &path), saved(&lamb, &path));
}

/// The file holds two steps at the start of the run that `presets_match_their_peers` checks.
#[test]
fn version_1_still_opens() {
    let (dev, (_folder, path)) = (device(), scratch_file());
    fs::write(&path, include_bytes!("lamb_v1.safetensors")).unwrap();
    let mut params = [dev.blank(Bf16, &[2]), dev.blank(F32, &[1])];
    let mut lamb = Lamb::with_groups(&dev, params.iter().zip(0..), &[LambConfig::optax(); 2]).unwrap();
    lamb.load(&path).unwrap();
    assert_eq!(lamb.configs(), [LambConfig::apex().lr(0.1), LambConfig::deepspeed()]);
    assert_eq!((lamb.step_count().unwrap(), lamb.loss_scale(), lamb.skip_non_finite()), (2, 2.0, true));
    lamb.step(&mut params, &[dev.vector(F32, &[1.2, 1.6]), dev.blank(F32, &[1])]).unwrap();
    assert_close(dev.floats(lamb.master_weight(0).unwrap())[0], 2.045407);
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
        (edited(&good, "version", "1", "2"), "version 2"),
        (edited(&good, "version", "1", "one"), "`version`"),
        (edited(&good, "format", "lamb", "adamw"), "kernary.adamw"),
        (edited(&good, "settings", "0.999", "1.5"), "`beta2` is 1.5"),
        (edited(&good, "settings", "moments", "sometimes"), "`bias_correction`"),
        (edited(&good, "settings", "{", r#"{"nesterov":true,"#), "nesterov"),
        (edited(&good, "settings", "{", &"[".repeat(100_000)), "`settings`"),
        (edited(&good, "settings", "[0,0,1", "[0,1,1"), "parameter 1 in group 1"),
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
    fs::write(&path, edited(&good, "version", "1", "1")).unwrap();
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
