//! Compiled graphs, and their caches.
#![allow(unsafe_code, reason = "Synapse's C interface")]

use std::collections::{BTreeSet, HashMap};
use std::ffi::{CStr, CString};
use std::fs;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use kernary_core::backend::DiskCache;
use kernary_core::{Error, Result};

use crate::compiler::{compile, tensor_name};
use crate::configuration::Configuration;
use crate::generation::Generation;
use crate::graph::Blueprint;
use crate::graph::wire::DIMS;
use crate::memory::ALIGNMENT;
use crate::stream::Stream;
use crate::synapse::{self, DATA_TENSOR, LaunchTensor, Owner, Synapse, call, create};

/// Whoever drops it first waits for its launches.
pub(crate) struct Recipe {
    handle: Owner,
    /// The name, id and section of each input and output.
    tensors: Vec<(CString, u64, usize)>,
    pub workspace_bytes: usize,
}

impl Recipe {
    fn new(synapse: &Synapse, handle: Owner, blueprint: &Blueprint) -> Result<Self> {
        let bound =
            blueprint.tensors.iter().enumerate().filter_map(|(id, tensor)| Some((id, tensor.section?)));
        let mut tensors: Vec<_> = bound.map(|(id, section)| (tensor_name(id), 0, section)).collect();
        let mut names: Vec<_> = tensors.iter().map(|(name, ..)| name.as_ptr()).collect();
        let (mut ids, mut bytes) = (vec![0; names.len()], 0);
        // SAFETY: the recipe is alive, and there is an id for each name.
        unsafe {
            call!(
                synapse,
                synTensorRetrieveIds(handle.get(), names.as_mut_ptr(), ids.as_mut_ptr(), ids.len() as u32)
            )?;
            call!(synapse, synWorkspaceGetSize(&mut bytes, handle.get()))?;
        }
        for ((name, known, _), id) in tensors.iter_mut().zip(ids) {
            // Synapse reports success for a name that it does not know.
            if id == u64::MAX {
                return Err(Error::driver("synTensorRetrieveIds", format!("the recipe has no {name:?}")));
            }
            *known = id;
        }
        Ok(Self { handle, tensors, workspace_bytes: (bytes as usize).next_multiple_of(ALIGNMENT) })
    }

    /// # Safety
    /// `sections` must hold the address of each section, and `workspace` that of enough bytes. All must be apart,
    /// and live until the launch is done.
    pub unsafe fn launch(&self, stream: &Stream, sections: &[u64], workspace: u64) -> Result<()> {
        let bind = |(name, id, section): &(CString, u64, usize)| LaunchTensor {
            name: name.as_ptr(),
            address: sections[*section],
            kind: DATA_TENSOR,
            sizes: [0; DIMS],
            id: *id,
        };
        let (tensors, recipe) = (Vec::from_iter(self.tensors.iter().map(bind)), self.handle.get());
        let count = tensors.len() as u32;
        // SAFETY: the caller vouches for the memory, and Synapse is done with the list on return. There are no events.
        unsafe {
            call!(
                stream.card.synapse,
                synLaunchWithExternalEvents(
                    stream.handle(),
                    tensors.as_ptr(),
                    count,
                    workspace,
                    recipe,
                    null_mut(),
                    0,
                    0
                )
            )
        }
    }
}

/// The recipes of one target. Each lives for as long as a kernel uses it, so the target's bound on kernels is
/// theirs too.
pub(crate) struct Recipes {
    generation: Generation,
    configuration: Configuration,
    in_use: Mutex<HashMap<Blueprint, Weak<Recipe>>>,
    on_disk: DiskCache,
}

impl Recipes {
    pub fn new(generation: Generation, configuration: Configuration) -> Self {
        Self { generation, configuration, in_use: Mutex::default(), on_disk: DiskCache::for_backend("hpu") }
    }

    /// `kernel` names what the graph is for.
    pub fn get(&self, kernel: &str, blueprint: Blueprint) -> Result<Arc<Recipe>> {
        let in_use = || self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(recipe) = in_use().get(&blueprint).and_then(Weak::upgrade) {
            return Ok(recipe);
        }
        let synapse = synapse::get()?;
        let recipe = Arc::new(Recipe::new(synapse, self.fetch(synapse, kernel, &blueprint)?, &blueprint)?);
        let mut in_use = in_use();
        in_use.retain(|_, recipe| recipe.strong_count() > 0);
        in_use.insert(blueprint, Arc::downgrade(&recipe));
        Ok(recipe)
    }

    /// Trouble with the disk costs a compilation, and nothing more.
    fn fetch(&self, synapse: &'static Synapse, kernel: &str, blueprint: &Blueprint) -> Result<Owner> {
        let compile = || {
            log::debug!("compiling {kernel}");
            self.configuration.during(synapse, || {
                compile(synapse, self.generation, kernel, blueprint).map_err(|error| {
                    let guids = BTreeSet::from_iter(blueprint.nodes.iter().map(|node| &node.guid));
                    Error::compile(kernel, format!("{error}\nIts graph uses the kernels {guids:?}."))
                })
            })
        };
        let graph = format!("{blueprint:?}");
        let mut key = vec![self.generation.name, &synapse.version, &synapse.kernel_path, &graph];
        key.extend(self.configuration.key());
        let mut compiled = None;
        let stored = self.on_disk.get_or_compile(&key, || {
            serialize(synapse, compiled.insert(compile()).as_ref().map_err(Error::clone)?)
        });
        let passed_over = |error| log::info!("{kernel} goes without the disk cache: {error}");
        match compiled {
            Some(compiled) => compiled.inspect(|_| stored.map_or_else(passed_over, drop)),
            None => stored
                .and_then(|bytes| deserialize(synapse, &bytes))
                .map_err(passed_over)
                .or_else(|()| compile()),
        }
    }
}

/// Synapse saves and loads recipes by path alone, and trusts what it loads. So it is given a private file, and the
/// cache holds a checksum beside the bytes.
fn through_file<T>(work: impl FnOnce(&Path, &CStr) -> Result<T>) -> Result<T> {
    let folder = tempfile::tempdir().map_err(|error| Error::file(std::env::temp_dir(), error))?;
    let path = folder.path().join("recipe");
    work(
        &path,
        &CString::new(path.as_os_str().as_encoded_bytes()).map_err(|error| Error::file(&path, error))?,
    )
}

fn serialize(synapse: &Synapse, recipe: &Owner) -> Result<Vec<u8>> {
    through_file(|path, name| {
        // SAFETY: the recipe is alive, and the name is a string.
        unsafe { call!(synapse, synRecipeSerialize(recipe.get(), name.as_ptr()))? };
        fs::read(path).map_err(|error| Error::file(path, error))
    })
}

fn deserialize(synapse: &'static Synapse, bytes: &[u8]) -> Result<Owner> {
    through_file(|path, name| {
        fs::write(path, bytes).map_err(|error| Error::file(path, error))?;
        // SAFETY: the file holds what this version of Synapse wrote.
        unsafe { create!(synapse, synRecipeDeSerialize(name.as_ptr()), synRecipeDestroy) }
    })
}
