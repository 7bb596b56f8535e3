//! Makes and reads files through the safetensors crate, with none of kernary's code.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use kernary::checkpoint::{Checkpoint, Quantizer, Report};
use kernary::ops::ScaleRule;
use kernary::{DType, Fp6Scheme, Result, bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Exclusive, device};

pub const CHANNEL: Fp6Scheme = Fp6Scheme::per_channel(DType::E3m2);
pub const MX: Fp6Scheme = Fp6Scheme::per_block(DType::E2m3, ScaleRule::Even);
pub const INDEX: &str = "model.safetensors.index.json";
pub const WHOLE: &str = "model.safetensors";

#[derive(Clone, Debug, PartialEq)]
pub struct Raw {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Raw {
    pub fn floats(dtype: Dtype, shape: &[usize], values: &[f32]) -> Self {
        let bytes = values.iter().flat_map(|&value| match dtype {
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F32 => value.to_le_bytes().to_vec(),
            other => panic!("{other:?} is not a float dtype of these tests"),
        });
        Self { dtype, shape: shape.into(), bytes: bytes.collect() }
    }

    pub fn random(shape: &[usize]) -> Self {
        Self::floats(Dtype::BF16, shape, &values(shape.iter().product()))
    }

    pub fn zeros(dtype: Dtype, shape: &[usize]) -> Self {
        Self {
            dtype,
            shape: shape.into(),
            bytes: vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8],
        }
    }
}

/// Seeded, and exact in every float type.
pub fn values(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| f32::from(rng.i8(..)) / f32::from(64u16 << rng.u8(..3))).collect()
}

/// A temporary folder, by paths within it, and the device.
pub struct Folder {
    pub dev: Exclusive,
    root: TempDir,
}

impl Folder {
    pub fn new() -> Self {
        Self { dev: device(), root: tempfile::tempdir().unwrap() }
    }

    /// A model of two shards in `in`.
    pub fn with_model() -> Self {
        let this = Self::new();
        this.save(
            "in/a.safetensors",
            &[("embed.weight", Raw::random(&[5, 32])), ("x.up.weight", Raw::random(&[3, 32]))],
        );
        this.save(
            "in/b.safetensors",
            &[("y.up.weight", Raw::random(&[2, 64])), ("y.up.bias", Raw::random(&[2]))],
        );
        let map = json!({
            "embed.weight": "a.safetensors", "x.up.weight": "a.safetensors",
            "y.up.weight": "b.safetensors", "y.up.bias": "b.safetensors",
        });
        this.write(
            &format!("in/{INDEX}"),
            json!({ "metadata": { "total_size": 772, "note": 1 }, "weight_map": map }).to_string(),
        );
        this.write("in/config.json", "{\n  \"model_type\": \"toy\"\n}\n");
        this
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn save(&self, name: &str, tensors: &[(&str, Raw)]) {
        self.save_with(name, tensors, None);
    }

    pub fn save_with(&self, name: &str, tensors: &[(&str, Raw)], config: Option<&Value>) {
        let views = tensors
            .iter()
            .map(|(name, raw)| (*name, TensorView::new(raw.dtype, raw.shape.clone(), &raw.bytes).unwrap()));
        let notes = config.map(|config| HashMap::from([("quantization_config".into(), config.to_string())]));
        self.write(name, safetensors::serialize(views, notes).unwrap());
    }

    pub fn load(&self, name: &str) -> BTreeMap<String, Raw> {
        let raw = |view: TensorView| Raw {
            dtype: view.dtype(),
            shape: view.shape().into(),
            bytes: view.data().into(),
        };
        let bytes = self.read(name);
        SafeTensors::deserialize(&bytes)
            .unwrap()
            .tensors()
            .into_iter()
            .map(|(name, view)| (name, raw(view)))
            .collect()
    }

    /// Every file below `name`, and every empty folder.
    pub fn listing(&self, name: &str) -> Vec<String> {
        fn below(path: &Path) -> Vec<PathBuf> {
            let entries = fs::read_dir(path).into_iter().flatten().filter(|_| !path.is_symlink());
            let found: Vec<_> = entries.flat_map(|entry| below(&entry.unwrap().path())).collect();
            if found.is_empty() { vec![path.into()] } else { found }
        }
        let root = self.path(name);
        let within = |path: &PathBuf| path.strip_prefix(&root).unwrap().to_str().unwrap().replace('\\', "/");
        let mut names: Vec<_> = below(&root).iter().map(within).collect();
        names.sort();
        names
    }

    pub fn run(&self, quantizer: &Quantizer, input: &str, output: &str) -> Result<Report> {
        quantizer.run(&self.dev, self.path(input), self.path(output))
    }

    pub fn quantize(&self, scheme: Fp6Scheme, input: &str, output: &str) -> Report {
        self.run(&Quantizer::new(scheme), input, output).unwrap()
    }

    /// The run fails with all of `words`, and leaves no trace.
    #[track_caller]
    pub fn refuses(&self, quantizer: &Quantizer, input: &str, output: &str, words: &[&str]) {
        let before = self.listing("");
        self.dev.rejects(self.run(quantizer, input, output), words);
        assert_eq!(self.listing(""), before);
    }

    pub fn open(&self, name: &str) -> Result<Checkpoint> {
        Checkpoint::open(self.path(name))
    }

    /// The weight as its product with an identity matrix gives it, `[N, K]`.
    pub fn dequantize(&self, checkpoint: &Checkpoint, name: &str) -> Vec<f32> {
        let weight = checkpoint.fp6_weight(&self.dev, name).unwrap();
        let &[n, k] = checkpoint.entry(name).unwrap().shape() else { panic!("{name} is no matrix") };
        let identity: Vec<_> = (0..k * k).map(|at| f32::from(at / k == at % k)).collect();
        let (x, mut y) = (self.dev.upload(&identity, &[k, k]).unwrap(), self.dev.blank(DType::F32, &[k, n]));
        self.dev.run(weight.gemm(&x, &mut y)).unwrap();
        self.dev.floats(y.view().transpose(0, 1).unwrap())
    }
}
