//! The parameters, their gradients and their optimizer: on one device, or on every rank that `mpirun` starts.

use anyhow::Result;
use kernary::collective::Communicator;
use kernary::optim::{Lamb, LambConfig, Sharded};
use kernary::{Device, Tensor, View, ViewMut};

use crate::layers::zeros_like;

pub enum Trainer {
    Alone { lamb: Box<Lamb>, params: Vec<Tensor>, grads: Vec<Tensor> },
    Sharded(Box<Sharded<LambConfig>>),
}

/// The ranks that `mpirun` has started. Each rank of a machine takes its own card, unless `device` names one.
#[cfg(feature = "mpi")]
pub fn join_ranks(device: Option<&str>) -> Result<Communicator> {
    let name =
        device.map_or_else(|| kernary::best().map(|best| best.name().to_owned()), |name| Ok(name.into()))?;
    let (backend, local_rank) =
        (name.split(':').next().unwrap_or(""), kernary::collective::mpi_local_rank()?);
    let is_settled = backend == "cpu" || device.is_some_and(|name| name.contains(':'));
    let dev = kernary::open(&if is_settled { name.clone() } else { format!("{backend}:{local_rank}") })?;
    Ok(Communicator::mpi(&dev)?)
}

#[cfg(not(feature = "mpi"))]
pub fn join_ranks(_: Option<&str>) -> Result<Communicator> {
    anyhow::bail!("`--mpi` is set, but needs a build with `--features mpi`")
}

impl Trainer {
    pub fn new(dev: &Device, ranks: Option<&Communicator>, params: Vec<Tensor>) -> Result<Self> {
        // Matrices decay, strongly since the text is short, and gains do not. Clipping sees both groups.
        let config = LambConfig::optax().max_grad_norm(Some(1.0));
        let builder = Lamb::builder(&[config.weight_decay(0.5), config]);
        let grouped = params.iter().map(|param| (param, usize::from(param.shape().len() == 1)));
        Ok(match ranks {
            Some(ranks) => Self::Sharded(builder.build_sharded(ranks, grouped)?.into()),
            None => Self::Alone {
                lamb: builder.build(dev, grouped)?.into(),
                grads: params.iter().map(zeros_like).collect::<Result<_, _>>()?,
                params,
            },
        })
    }

    pub fn params_and_grads(&mut self) -> Result<(Vec<View<'_>>, Vec<ViewMut<'_>>)> {
        Ok(match self {
            Self::Alone { params, grads, .. } => {
                (params.iter().map(Tensor::view).collect(), grads.iter_mut().map(Tensor::view_mut).collect())
            }
            Self::Sharded(lamb) => lamb.params_and_grads()?,
        })
    }

    pub fn step(&mut self, lr: f64) -> Result<()> {
        let set_lr = |configs: &mut [LambConfig]| configs.iter_mut().for_each(|config| config.lr = lr);
        match self {
            Self::Alone { lamb, params, grads } => {
                set_lr(lamb.configs_mut());
                Ok(lamb.step(params, &*grads)?)
            }
            Self::Sharded(lamb) => {
                set_lr(lamb.configs_mut());
                Ok(lamb.step()?)
            }
        }
    }
}
