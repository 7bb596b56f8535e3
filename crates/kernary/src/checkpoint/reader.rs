//! Reading a checkpoint.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use safetensors::Dtype;
use serde_json::Value;

use super::files::{Files, Shard, Stored, zeroed};
use super::scheme::{Encoding, KEY, Scheme, TRANSPOSED_KEY, layer_name, scale_name};
use super::{bits, json};
use crate::ops::fp6_pack::BLOCK;
use crate::tensor_file::{file_dtype, swap_if_big_endian, tensor_dtype};
use crate::{ActivationScheme, DType, Device, Error, Fp6Weight, Layout, Result, Tensor};

/// What Quark stores beside a layer for its activations.
const ACTIVATION_TENSORS: [&str; 5] =
    ["input_scale", "input_zero_point", "output_scale", "output_zero_point", "prob_output_scale"];

/// A safetensors file or a model's folder, sharded or not, with or without FP6 weights.
///
/// Opening reads and checks the headers alone. Each tensor is read when it is asked for. The [module](super) has an
/// example.
#[derive(Debug)]
pub struct Checkpoint {
    files: Files,
    entries: BTreeMap<String, Entry>,
}

/// A tensor of a [`Checkpoint`]. The codes and scales of an FP6 weight are one entry.
#[derive(Clone, Debug)]
pub struct Entry {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    encoding: Option<Encoding>,
    was_transposed: bool,
}

impl Entry {
    /// Such as `model.layers.0.mlp.up_proj.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type in the file, by its name in safetensors, such as `BF16`. It is `U8` for an FP6 weight.
    pub fn stored_dtype(&self) -> &str {
        &self.dtype
    }

    /// For an FP6 weight, `[N, K]` as it is multiplied, and not as it is packed.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// [`DType::E3m2`] or [`DType::E2m3`], if this is an FP6 weight.
    pub fn fp6_format(&self) -> Option<DType> {
        self.encoding.map(|encoding| encoding.format)
    }

    /// How the layer of this FP6 weight rounds its input.
    pub fn activations(&self) -> ActivationScheme {
        self.encoding.map(|encoding| encoding.activations).unwrap_or_default()
    }

    /// Whether this FP6 weight was `[K, N]` before it was quantized, as those of GPT-2 are.
    pub fn was_transposed(&self) -> bool {
        self.was_transposed
    }
}

impl Checkpoint {
    /// Opens a file or a folder. It is an error if the checkpoint asks for quantized activations that are no
    /// [`ActivationScheme`], or has a PEFT adapter beside its weights.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_base(path.as_ref(), false)?.without_adapter()
    }

    /// As [`open`](Self::open), but takes only the weights of a checkpoint that asks for quantized activations of any
    /// kind. No activation is rounded, so results differ somewhat from Quark's.
    pub fn open_ignoring_activations(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_base(path.as_ref(), true)?.without_adapter()
    }

    /// For a frontend that applies the adapter itself.
    #[doc(hidden)]
    pub fn open_base(path: &Path, ignores_activations: bool) -> Result<Self> {
        Self::new(Files::open(path)?, ignores_activations)
    }

    #[doc(hidden)]
    pub fn has_adapter(&self) -> bool {
        let has = |name| self.files.path.join(name).exists();
        has("adapter_config.json") && (has("adapter_model.safetensors") || has("adapter_model.bin"))
    }

    fn without_adapter(self) -> Result<Self> {
        if self.has_adapter() {
            let message = "has an adapter, which only PyTorch's `from_pretrained` applies; merge it before quantizing, \
                or move it out to read the base model";
            return Err(Error::file(&self.files.path, message));
        }
        Ok(self)
    }

    fn new(files: Files, ignores_activations: bool) -> Result<Self> {
        let declare = |path, config| Declared::new(path, config, ignores_activations);
        let in_config = files.config.as_ref().and_then(|config| {
            let found = config.fields.get(KEY).filter(|found| !found.is_null())?;
            Some(declare(&config.path, found.clone()))
        });
        let in_config = in_config.transpose()?;
        let in_shards = files.shards.iter().map(|shard| {
            let config = shard.notes.get(KEY).map(|text| json::parse(text)).transpose();
            let config =
                config.map_err(|problem| Error::file(&shard.path, format!("its `{KEY}` {problem}")))?;
            let declared = config.map(|config| declare(&shard.path, config.into())).transpose()?;
            Ok((declared, transposed_weights(shard)?))
        });
        let in_shards = in_shards.collect::<Result<Vec<_>>>()?;

        let mut entries = BTreeMap::new();
        // A weight sorts before its scales.
        let mut scales = HashSet::new();
        for (name, stored) in &files.tensors {
            let (in_shard, transposed) = &in_shards[stored.shard];
            let declared = in_config.as_ref().or(in_shard.as_ref());
            let is_for_activations = declared.is_some_and(|declared| declared.scheme.has_activations)
                && name.rsplit('.').next().is_some_and(|last| ACTIVATION_TENSORS.contains(&last));
            if is_for_activations || scales.contains(name) {
                continue;
            }
            let (dtype, shape) = (stored.info.dtype.to_string(), stored.info.shape.clone());
            let mut entry = Entry { name: name.clone(), dtype, shape, encoding: None, was_transposed: false };
            if is_packed(&files, name, stored, declared.is_some())? {
                let declared = declared.ok_or_else(|| {
                    let hint =
                        if files.is_folder { "" } else { "; if a config.json has one, open its folder" };
                    files.error(stored, format!("`{name}` is packed, but no `{KEY}` says how{hint}"))
                })?;
                let encoding = declared.encoding(name)?;
                if in_shard.as_ref().map_or(Ok(encoding), |own| own.encoding(name))? != encoding {
                    let config = declared.path.display();
                    return Err(
                        files.error(stored, format!("and {config} disagree on the scheme of `{name}`"))
                    );
                }
                entry.shape = unpacked_shape(&files, name, stored, encoding)?.into();
                (entry.encoding, entry.was_transposed) = (Some(encoding), transposed.contains(name));
                scales.insert(scale_name(name));
            }
            entries.insert(name.clone(), entry);
        }
        Ok(Self { files, entries })
    }

    /// Every tensor, in the order of their names.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = &Entry> {
        self.entries.values()
    }

    /// The files that hold the tensors, after their index if they have one.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.paths()
    }

    /// The tensor of this name, if there is one.
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name)
    }

    /// The FP6 weight `name`, ready to multiply by on `device`. Its products round their input as the config asks.
    pub fn fp6_weight(&self, device: &Device, name: &str) -> Result<Fp6Weight> {
        let (codes, scales) = self.codes(device, name)?;
        Ok(Fp6Weight::from_codes(&codes, &scales)?.with_activations(self.entries[name].activations()))
    }

    /// The codes and scales of the FP6 weight `name`, as [`Fp6Weight::from_codes`] takes them. Give the result
    /// the entry's [`activations`](Entry::activations) too.
    pub fn codes(&self, device: &Device, name: &str) -> Result<(Tensor, Tensor)> {
        let (entry, stored) = self.find(name)?;
        let (Some(encoding), &[n, k]) = (entry.encoding, &entry.shape[..]) else {
            return Err(self.files.error(stored, format!("`{name}` is {stored}, and not an FP6 weight")));
        };
        let stored_scales = &self.files.tensors[&scale_name(name)];
        let scales = self.files.read(stored_scales)?;
        let bad_row = if encoding.has_blocks {
            scales.iter().position(|&byte| byte == u8::MAX).map(|at| at / (k / BLOCK))
        } else {
            scales.as_chunks().0.iter().position(|&bytes| !f32::from_le_bytes(bytes).is_finite())
        };
        if let Some(row) = bad_row {
            let message = format!("row {row} of `{name}_scale` holds an infinity or NaN, but must be finite");
            return Err(self.files.error(stored_scales, message));
        }
        let mut codes = zeroed(n * k)?;
        bits::unpack(&self.files.read(stored)?, &mut codes);
        let (scale_dtype, scale_shape) = encoding.scales(n, k);
        Ok((
            upload(device, codes, encoding.format, &[n, k])?,
            upload(device, scales, scale_dtype, &scale_shape)?,
        ))
    }

    /// A tensor that is not in FP6, such as a bias, on `device`. Its type must be a [`DType`].
    pub fn tensor(&self, device: &Device, name: &str) -> Result<Tensor> {
        let stored = self.find_plain(name)?;
        let dtype = tensor_dtype(stored.info.dtype).ok_or_else(|| {
            self.files
                .error(stored, format!("`{name}` is {stored}, a type that kernary lacks; read its `bytes`"))
        })?;
        upload(device, self.files.read(stored)?, dtype, &stored.info.shape)
    }

    /// The little-endian bytes of a tensor that is not in FP6.
    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        self.files.read(self.find_plain(name)?)
    }

    fn find(&self, name: &str) -> Result<(&Entry, &Stored)> {
        let found = self.entries.get(name).zip(self.files.tensors.get(name));
        found.ok_or_else(|| Error::file(&self.files.path, format!("has no tensor `{name}`")))
    }

    fn find_plain(&self, name: &str) -> Result<&Stored> {
        match self.find(name)? {
            (Entry { encoding: None, .. }, stored) => Ok(stored),
            (_, stored) => {
                Err(self.files.error(stored, format!("`{name}` is an FP6 weight; read it as one")))
            }
        }
    }
}

/// A scheme, with the file that its errors are about.
struct Declared<'a> {
    path: &'a Path,
    scheme: Scheme,
}

impl<'a> Declared<'a> {
    fn new(path: &'a Path, config: Value, ignores_activations: bool) -> Result<Self> {
        let scheme = Scheme::parse(&config, ignores_activations);
        Ok(Self { path, scheme: scheme.map_err(|problem| Self::error(path, problem))? })
    }

    fn encoding(&self, weight: &str) -> Result<Encoding> {
        self.scheme.encoding(layer_name(weight)).map_err(|problem| Self::error(self.path, problem))
    }

    fn error(path: &Path, problem: String) -> Error {
        Error::file(path, format!("in `{KEY}`, {problem}"))
    }
}

fn transposed_weights(shard: &Shard) -> Result<HashSet<String>> {
    let names = shard.notes.get(TRANSPOSED_KEY).map_or(Ok(HashSet::new()), |text| serde_json::from_str(text));
    names.map_err(|error| Error::file(&shard.path, format!("has bad `{TRANSPOSED_KEY}`: {error}")))
}

/// Whether `name` holds codes. Under a scheme, half of a packed weight is an error.
fn is_packed(files: &Files, name: &str, stored: &Stored, has_scheme: bool) -> Result<bool> {
    let (is_bytes, has_scales) =
        (stored.info.dtype == Dtype::U8, files.tensors.contains_key(&scale_name(name)));
    let is_weight = name.ends_with(".weight");
    let problem = match name.strip_suffix("_scale") {
        _ if !has_scheme => return Ok(is_bytes && has_scales),
        Some(weight) if weight.ends_with(".weight") => format!("has `{name}`, but not `{weight}`"),
        _ if is_weight && is_bytes && !has_scales => {
            format!("has the packed `{name}`, but not `{name}_scale`")
        }
        _ if is_weight && !is_bytes && has_scales => {
            format!("`{name}` has scales and is {stored}, but must be U8")
        }
        _ => return Ok(is_bytes && has_scales),
    };
    Err(files.error(stored, problem))
}

fn unpacked_shape(files: &Files, name: &str, stored: &Stored, encoding: Encoding) -> Result<[usize; 2]> {
    let step = encoding.column_step();
    let (n, k) = match stored.info.shape[..] {
        [n, bytes] if n > 0 && bytes > 0 && bytes % (step / 4 * 3) == 0 => (n, bytes / 3 * 4),
        _ => {
            let needed = format!("U8[N, 3K/4] with N above 0 and K a positive multiple of {step}");
            return Err(files.error(stored, format!("`{name}` is {stored}, but must be {needed}")));
        }
    };
    let (scales, (dtype, shape)) = (&files.tensors[&scale_name(name)], encoding.scales(n, k));
    let (found, dtype) =
        (scales.info.dtype, file_dtype(dtype).map_err(|error| files.error(scales, error.to_string()))?);
    if scales.info.shape != shape || found != dtype && (found, dtype) != (Dtype::F8_E8M0, Dtype::U8) {
        let message =
            format!("`{name}_scale` is {scales}, but a weight of [{n}, {k}] needs {dtype}{shape:?}");
        return Err(files.error(scales, message));
    }
    Ok([n, k])
}

pub(super) fn upload(device: &Device, mut bytes: Vec<u8>, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let mut tensor = device.zeros(Layout::new(dtype, shape)?)?;
    swap_if_big_endian(&mut bytes, dtype);
    device.write(tensor.view_mut().reinterpret(0, Layout::new(DType::U8, &[bytes.len()])?)?, &bytes)?;
    Ok(tensor)
}
