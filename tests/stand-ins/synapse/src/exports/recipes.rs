//! Compiling, storing and launching.

use std::fs;
use std::sync::Arc;

use super::{List, Out, Text, export};
use crate::abi::{DATA_TENSOR, FLAGS_TENSOR_NAME, Handle, LaunchTensorInfo, Status};
use crate::recipe::Recipe;
use crate::recipe_file;
use crate::refusal::{Result, require};

export! { call, runtime;
    fn synGraphCompile(recipe: Out<Handle>, graph: Handle, name: Text, _log: Text) {
        name.get()?;
        recipe.set(runtime.compile(graph)?)
    }
    fn synRecipeDestroy(recipe: Handle) {
        runtime.recipes.remove(recipe).map(drop)
    }
    fn synWorkspaceGetSize(bytes: Out<u64>, recipe: Handle) {
        bytes.set(runtime.recipes.get(recipe)?.workspace_bytes as u64)
    }
    fn synTensorRetrieveIds(recipe: Handle, names: List<Text>, ids: Out<u64>, count: u32) {
        let recipe = runtime.recipes.get(recipe)?;
        let found = names.get(count)?.iter().map(|name| Ok(recipe.id_of(&name.get()?)));
        ids.set_all(found.collect::<Result<Vec<_>>>()?)
    }
    fn synRecipeSerialize(recipe: Handle, path: Text) {
        let file = recipe_file::encode(&runtime.recipes.get(recipe)?.plan);
        fs::write(path.get()?, file).map_err(|error| Status::Fail.mishap(error.to_string()))
    }
    fn synRecipeDeSerialize(recipe: Out<Handle>, path: Text) {
        let file = fs::read(path.get()?).map_err(|error| Status::Fail.mishap(error.to_string()))?;
        // Synapse trusts the file, so the caller must have checked it.
        let plan = recipe_file::decode(&file).ok_or_else(|| Status::Fail.misuse("the file is damaged"))?;
        recipe.set(runtime.recipes.add(Arc::new(Recipe::new(plan, &runtime.settings)?)))
    }
    fn synLaunchWithExternalEvents(
        stream: Handle, tensors: List<LaunchTensorInfo>, count: u32, workspace: u64, recipe: Handle,
        _events: List<Handle>, event_count: u32, flags: u32,
    ) {
        require!(event_count == 0, Unsupported, "external events are not modelled");
        let bindings = bindings(runtime.recipes.get(recipe)?, tensors.get(count)?, flags)?;
        runtime.launch(stream, recipe, &bindings, workspace)
    }
}

fn bindings(recipe: &Recipe, tensors: &[LaunchTensorInfo], flags: u32) -> Result<Vec<(u64, u64)>> {
    require!(flags <= FLAGS_TENSOR_NAME, InvalidArgument, "a launch's flags are {flags:#x}");
    let binding = |tensor: &LaunchTensorInfo| {
        require!(tensor.tensor_type == DATA_TENSOR, FailedSectionValidation, "a tensor has the wrong type");
        let id = if flags == FLAGS_TENSOR_NAME { recipe.id_of(&Text(tensor.name).get()?) } else { tensor.id };
        Ok((id, tensor.address))
    };
    tensors.iter().map(binding).collect()
}
