//! Compiled shaders, kept by their source.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use kernary_core::{Error, Result};
use wgpu::{BindGroupLayout, BindGroupLayoutEntry, BufferBindingType};

use super::{Context, lock};
use crate::shader::records::Record;
use crate::shader::{self, File};

pub(crate) struct Pipeline {
    pub(super) raw: wgpu::ComputePipeline,
    /// Group 0. It depends on the number of bindings alone, so pipelines share bind groups.
    pub(super) storage_layout: BindGroupLayout,
}

pub(crate) struct Pipelines {
    /// Group 1.
    pub(super) params_layout: BindGroupLayout,
    by_source: Mutex<HashMap<String, Arc<Pipeline>>>,
    #[cfg(test)]
    plant: Option<fn(&str) -> String>,
}

/// wgpu tracks whole buffers, and tensors share them, so even an input cannot be bound read-only.
const TENSORS: BufferBindingType = BufferBindingType::Storage { read_only: false };

/// wgpu returns the same layout for the same entries.
fn layout(context: &Context, bindings: usize, ty: BufferBindingType) -> Result<BindGroupLayout> {
    let has_dynamic_offset = ty != TENSORS;
    let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset, min_binding_size: None };
    let entry =
        |binding| BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None };
    let entries: Vec<_> = (0..bindings as u32).map(entry).collect();
    let request = wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries };
    context.checked("create_bind_group_layout", || context.device.create_bind_group_layout(&request))
}

impl Pipelines {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let params = match context.capabilities.params_in_storage {
            true => BufferBindingType::Storage { read_only: true },
            false => BufferBindingType::Uniform,
        };
        Ok(Self {
            params_layout: layout(context, 1, params)?,
            by_source: Mutex::default(),
            #[cfg(test)]
            plant: None,
        })
    }

    #[cfg(test)]
    pub(super) fn planting(self, plant: Option<fn(&str) -> String>) -> Self {
        Self { plant, ..self }
    }

    /// The pipeline of a file with one binding, which asks the host only for parameters that are a `P`.
    pub fn standalone<P: Record>(&self, context: &Context, file: &File) -> Result<Arc<Pipeline>> {
        self.get(context, file.name, &shader::standalone::<P>(file, &context.capabilities), 1)
    }

    pub fn get(&self, context: &Context, name: &str, source: &str, bindings: usize) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = lock(&self.by_source).get(source) {
            return Ok(Arc::clone(pipeline));
        }
        log::debug!("{}: compiling {name}", context.name);
        let storage_layout = layout(context, bindings, TENSORS)?;
        #[cfg(test)]
        let module = shader::parse(name, &self.plant.map_or(source.into(), |plant| plant(source)))?;
        #[cfg(not(test))]
        let module = shader::parse(name, source)?;
        let compiled = context.catching(|| self.compile(&context.device, name, module, &storage_layout));
        context.require_alive()?;
        let raw = compiled.map_err(|error| match error {
            wgpu::Error::OutOfMemory { .. } => {
                Error::vendor("create_compute_pipeline", error.to_string(), true)
            }
            _ => Error::compile(name, error.to_string()),
        })?;
        let pipeline = Arc::new(Pipeline { raw, storage_layout });
        Ok(Arc::clone(lock(&self.by_source).entry(source.into()).or_insert(pipeline)))
    }

    #[allow(unsafe_code)]
    fn compile(
        &self,
        device: &wgpu::Device,
        name: &str,
        module: wgpu::naga::Module,
        storage_layout: &BindGroupLayout,
    ) -> wgpu::ComputePipeline {
        let label = Some(name);
        let shader =
            wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Naga(Cow::Owned(module)) };
        // The counter that wgpu would add to each loop keeps drivers from unrolling it.
        let checks =
            wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..wgpu::ShaderRuntimeChecks::checked() };
        // SAFETY: the source is this crate's own, and each loop in it ends, as `tests::loops` holds.
        let module = unsafe { device.create_shader_module_trusted(shader, checks) };
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(storage_layout), Some(&self.params_layout)],
            immediate_size: 0,
        });
        device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&layout),
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        })
    }
}
