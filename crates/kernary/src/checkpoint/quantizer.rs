//! Writing a checkpoint.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::MAX_JSON_BYTES;
use super::files::{CONFIG, Files, Stored, unreadable};
use super::json::shown;
use super::other_files::OtherFiles;
use super::output::{Staging, file_name};
use super::reader::upload;
use super::rounding::Rounded;
use super::scheme::{self, Encoding, KEY, TRANSPOSED_KEY, layer_name, scale_name};
use super::selection::{self, Choices, Matrix};
use crate::tensor_file::{Header, file_dtype};
use crate::{DType, Device, Error, Fp6Scheme, Result};

/// Turns a safetensors file into a file, or a model's folder into a folder, with linear layers' weights in FP6.
///
/// By default it takes each matrix of f32, f16 or bf16 named `*.weight`, but for embeddings, output heads, norms,
/// MoE routers and adapters. A folder's other files and subfolders are copied. It holds one tensor at a time. The
/// [module](super) has an example.
///
/// Subfolders are copied with any weights in them, and a link is copied as its contents. Left out are hidden files,
/// links that lead in a circle, and the model's own weights in another format or precision, such as `pytorch_model.bin`
/// or `model.fp16.safetensors`. `config.json` gains a `quantization_config`.
///
/// A weight that is not finite is an error that names it and the position. So are a model that is already quantized,
/// and an adapter with no model. A process that is killed outright leaves a folder `kernary-partial-*`, to be deleted.
#[derive(Clone, Debug)]
#[must_use]
pub struct Quantizer {
    scheme: Fp6Scheme,
    include: Vec<String>,
    exclude: Vec<String>,
}

/// How far [`Quantizer::run_with_progress`] has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The tensors that are written.
    pub done: usize,
    /// All the tensors of the input.
    pub total: usize,
    /// The name of the one that comes next, or `None` after the last.
    pub next: Option<&'a str>,
}

/// What a [`Quantizer`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Every tensor of the input, in the order of their names.
    pub tensors: Vec<TensorReport>,
    /// The folder's other files that were copied, such as the tokenizer's or an adapter's, by their paths within it.
    pub copied_files: Vec<PathBuf>,
    /// Those that were not: hidden ones, the same weights in another format, and links that lead in a circle.
    pub skipped_files: Vec<PathBuf>,
}

/// What a [`Quantizer`] did with one tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorReport {
    /// Its name, in the input and the output.
    pub name: String,
    /// Its shape in the input.
    pub shape: Vec<usize>,
    /// Its size in the input.
    pub input_bytes: u64,
    /// Its size in the output, with any scales.
    pub output_bytes: u64,
    /// Why it was copied as it is, in words for people. `None` if it was quantized.
    pub left: Option<String>,
    /// `‖output − input‖₂ / ‖input‖₂`, and 0 for a tensor of zeros.
    pub relative_error: f64,
    /// The largest `|output − input|`.
    pub max_error: f64,
}

impl Quantizer {
    /// `scheme` is an [`Fp6Scheme`], or just a format. MXFP6 is written in AMD Quark's layout.
    pub fn new(scheme: impl Into<Fp6Scheme>) -> Self {
        Self { scheme: scheme.into(), include: Vec::new(), exclude: Vec::new() }
    }

    /// Keeps to the weights that this or another included pattern matches. It is an error if that is none.
    ///
    /// A pattern has the wildcards `*`, `?` and `[...]`, and matches the whole name of a tensor, of its layer, or of
    /// a module that holds the layer. One that spells out the last part of a layer's name, as `lm_head` or `*.gate`
    /// does, takes that layer even if the defaults would leave it.
    pub fn include(mut self, pattern: impl Into<String>) -> Self {
        self.include.push(pattern.into());
        self
    }

    /// Leaves the weights that `pattern` matches, even included ones. It is an error if it matches no tensor.
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.exclude.push(pattern.into());
        self
    }

    /// Quantizes on `device`. `output` must not exist, or be an empty folder. It appears whole or not at all.
    pub fn run(&self, device: &Device, input: impl AsRef<Path>, output: impl AsRef<Path>) -> Result<Report> {
        self.run_with_progress(device, input, output, |_| ControlFlow::Continue(()))
    }

    /// As [`run`](Self::run), but calls `progress` before each tensor and after the last.
    ///
    /// A `Break` ends the run with an error, and leaves nothing.
    pub fn run_with_progress(
        &self,
        device: &Device,
        input: impl AsRef<Path>,
        output: impl AsRef<Path>,
        mut progress: impl FnMut(Progress<'_>) -> ControlFlow<()>,
    ) -> Result<Report> {
        let format = self.scheme.format();
        if !DType::FP6.contains(&format) {
            return Err(Error::invalid(
                "quantize",
                format!("`format` is {format}, but must be e3m2 or e2m3"),
            ));
        }
        let files = Files::open(input.as_ref())?;
        if file_name(files.entry_point()) == Path::new("adapter_model.safetensors") {
            let message =
                "is an adapter, and not a model; quantize its base model, and load the adapter onto that";
            return Err(Error::file(files.entry_point(), message));
        }
        require_unquantized(&files)?;
        let choices = selection::choose(&files, Encoding::of(self.scheme), &self.include, &self.exclude)?;
        let others = OtherFiles::of(&files, output.as_ref())?;
        let staging = Staging::new(output.as_ref(), files.is_folder)?;
        let config =
            scheme::describe(self.scheme, crate::ActivationScheme::default(), &layers_left(&files, &choices));
        let job = Job { device, scheme: self.scheme, files: &files, choices, config, staging };
        let tensors = job.run(&others, &mut progress)?;
        Ok(Report { tensors, copied_files: others.copied, skipped_files: others.skipped })
    }
}

fn require_unquantized(files: &Files) -> Result<()> {
    let refuse = |path: &Path, sign: String| {
        Err(Error::file(
            path,
            format!("is already quantized: {sign}; start from the model in f32, f16 or bf16"),
        ))
    };
    if let Some(config) = &files.config {
        let nested = config.fields.get("text_config").and_then(|text| text.get(KEY));
        if let Some(found) = config.fields.get(KEY).into_iter().chain(nested).find(|found| !found.is_null()) {
            return refuse(
                &config.path,
                format!("it has a `{KEY}`, whose method is {}", shown(&found["quant_method"])),
            );
        }
    }
    if let Some(shard) = files.shards.iter().find(|shard| shard.notes.contains_key(KEY)) {
        return refuse(&shard.path, format!("it has a `{KEY}`"));
    }
    let signs = [".weight_scale", ".weight_scale_inv", ".qweight", ".weight.absmax"];
    // A reader would take these for FP6 codes.
    let looks_packed = |name: &str, stored: &Stored| {
        stored.info.dtype == Dtype::U8
            && (name.ends_with(".weight") || files.tensors.contains_key(&scale_name(name)))
    };
    let is_sign =
        |name: &str, stored| signs.iter().any(|sign| name.ends_with(sign)) || looks_packed(name, stored);
    match files.tensors.iter().find(|(name, stored)| is_sign(name, stored)) {
        Some((name, stored)) => refuse(&files.path, format!("it has `{name}`, which is {stored}")),
        None => Ok(()),
    }
}

/// Quark takes each linear layer for quantized unless it is listed, even a tied head that no file holds.
fn layers_left<'f>(files: &'f Files, choices: &Choices<'f>) -> BTreeSet<&'f str> {
    let is_layer = |name: &str| name.ends_with(".weight") && files.tensors[name].info.shape.len() >= 2;
    let left = choices.iter().filter(|(name, choice)| choice.is_err() && is_layer(name));
    let head = (!choices.contains_key("lm_head.weight")).then_some("lm_head");
    left.map(|(name, _)| layer_name(name)).chain(head).collect()
}

/// A run whose input has passed every check that needs no data.
struct Job<'a> {
    device: &'a Device,
    scheme: Fp6Scheme,
    files: &'a Files,
    choices: Choices<'a>,
    config: Value,
    staging: Staging,
}

impl Job<'_> {
    fn run(
        self,
        others: &OtherFiles,
        progress: &mut dyn FnMut(Progress<'_>) -> ControlFlow<()>,
    ) -> Result<Vec<TensorReport>> {
        let files = self.files;
        let mut by_shard = vec![Vec::new(); files.shards.len()];
        files.tensors.iter().for_each(|(name, stored)| by_shard[stored.shard].push(name.as_str()));
        let headers = by_shard.iter().enumerate().map(|(shard, names)| self.header(shard, names));
        let headers = headers.collect::<Result<Vec<_>>>()?;

        let mut proceed = |done, next| match progress(Progress { done, total: files.tensors.len(), next }) {
            ControlFlow::Break(()) => Err(self.staging.error("the run was stopped")),
            ControlFlow::Continue(()) => Ok(()),
        };

        others.folders.iter().try_for_each(|name| self.staging.create_folder(name))?;
        // A shard's header comes after its data and the index after all, so that what a killed run leaves opens as nothing.
        for name in &others.copied {
            let path = files.path.join(name);
            self.staging.write(name, File::open(&path).map_err(|error| unreadable(&path, error))?)?;
        }
        if let Some(config) = &files.config {
            self.staging.write(Path::new(CONFIG), config.with_field(KEY, &self.config).as_bytes())?;
        }
        let mut reports = Vec::new();
        for ((shard, names), header) in files.shards.iter().zip(by_shard).zip(&headers) {
            let file = self.staging.create(file_name(&shard.path))?;
            for name in names {
                proceed(reports.len(), Some(name))?;
                reports.push(self.write_tensor(&file, header, name)?);
            }
            self.write_at(&file, 0, &header.bytes[..], header.bytes.len())?;
            file.sync_all().map_err(|error| self.staging.error(error))?;
        }
        proceed(reports.len(), None)?;
        let entry_point = file_name(files.entry_point());
        if let Some(index) = &files.index {
            let index = self.index(index.fields.clone(), &headers, &reports);
            self.staging.write(entry_point, format!("{index:#}\n").as_bytes())?;
        }
        self.staging.publish(entry_point)?;
        reports.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(reports)
    }

    fn header(&self, shard: usize, names: &[&str]) -> Result<Header> {
        let (mut tensors, mut transposed) = (Vec::new(), Vec::new());
        for &name in names {
            let stored = &self.files.tensors[name];
            let Ok(Matrix { n, k, is_transposed, .. }) = self.choices[name] else {
                tensors.push((name.to_owned(), stored.info.dtype, stored.info.shape.clone()));
                continue;
            };
            if self.files.tensors.contains_key(&scale_name(name)) {
                let message =
                    format!("has `{name}_scale`, the name that the scales of `{name}` need; exclude it");
                return Err(self.files.error(stored, message));
            }
            let (scale_dtype, scale_shape) = Encoding::of(self.scheme).scales(n, k);
            tensors.push((name.to_owned(), Dtype::U8, vec![n, k / 4 * 3]));
            let scale_dtype = file_dtype(scale_dtype).map_err(|error| self.staging.error(error))?;
            tensors.push((scale_name(name), scale_dtype, scale_shape));
            transposed.extend(is_transposed.then_some(name));
        }
        // Widest first, so that every tensor is aligned for readers that map the file.
        tensors.sort_by_key(|(_, dtype, _)| Reverse(dtype.bitsize()));

        let mut notes: HashMap<_, _> = self.files.shards[shard].notes.clone().into_iter().collect();
        notes.entry("format".into()).or_insert_with(|| "pt".into());
        notes.insert(KEY.into(), self.config.to_string());
        notes.remove(TRANSPOSED_KEY);
        if !transposed.is_empty() {
            notes.insert(TRANSPOSED_KEY.into(), json!(transposed).to_string());
        }
        Header::new(notes, tensors, MAX_JSON_BYTES).map_err(|error| self.staging.error(error))
    }

    fn write_tensor(&self, file: &File, header: &Header, name: &str) -> Result<TensorReport> {
        let stored = &self.files.tensors[name];
        let mut report = TensorReport {
            name: name.into(),
            shape: stored.info.shape.clone(),
            input_bytes: stored.bytes() as u64,
            output_bytes: stored.bytes() as u64,
            left: self.choices[name].clone().err(),
            relative_error: 0.0,
            max_error: 0.0,
        };
        let Ok(matrix) = self.choices[name] else {
            self.write_at(file, header.starts[name], self.files.reader(stored)?, stored.bytes())?;
            return Ok(report);
        };
        let rounded = self.round(name, stored, matrix)?;
        self.write_at(file, header.starts[name], &rounded.packed[..], rounded.packed.len())?;
        self.write_at(file, header.starts[&scale_name(name)], &rounded.scales[..], rounded.scales.len())?;
        report.output_bytes = (rounded.packed.len() + rounded.scales.len()) as u64;
        (report.relative_error, report.max_error) = (rounded.relative_error(), rounded.max_error);
        Ok(report)
    }

    fn round(&self, name: &str, stored: &Stored, matrix: Matrix) -> Result<Rounded> {
        let tensor = upload(self.device, self.files.read(stored)?, matrix.dtype, &stored.info.shape)?;
        let weight = if matrix.is_transposed { tensor.view().transpose(0, 1)? } else { tensor.view() };
        Rounded::new(weight, self.scheme, |row, column, found| {
            let at = if matrix.is_transposed { [column, row] } else { [row, column] };
            self.files.error(stored, format!("`{name}` holds {found} at {at:?}, but a weight must be finite"))
        })
    }

    fn write_at(&self, mut file: &File, start: u64, mut source: impl Read, bytes: usize) -> Result<()> {
        match file.seek(SeekFrom::Start(start)).and_then(|_| io::copy(&mut source, &mut file)) {
            Ok(copied) if copied == bytes as u64 => Ok(()),
            Ok(_) => Err(self.staging.error("the input was cut short while it was read")),
            Err(error) => Err(self.staging.error(error)),
        }
    }

    fn index(&self, mut fields: Map<String, Value>, headers: &[Header], reports: &[TensorReport]) -> Value {
        let places = self.files.shards.iter().zip(headers).flat_map(|(shard, header)| {
            header.starts.keys().map(|tensor| (tensor, file_name(&shard.path).to_string_lossy()))
        });
        fields.insert("weight_map".into(), json!(places.collect::<BTreeMap<_, _>>()));
        let mut metadata = fields.remove("metadata").filter(Value::is_object).unwrap_or_default();
        metadata["total_size"] = reports.iter().map(|report| report.output_bytes).sum::<u64>().into();
        fields.insert("metadata".into(), metadata);
        fields.into()
    }
}
