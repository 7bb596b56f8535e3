//! Where parameters and gradients lie in the buffers that collectives move, and which rank steps which part.

use std::ops::Range;

use crate::{DType, Device, Layout, Result, Tensor, View, ViewMut};

/// Tensors and shards start on a multiple of this many elements, so that kernels take their aligned paths.
const ALIGNMENT: usize = 64;

/// Each bucket holds whole tensors of one dtype, and is cut into one equal shard for each rank. So a rank has at
/// most one run of a tensor, and the list of its runs is parallel to the list of parameters.
pub(super) struct Buckets {
    ranks: usize,
    /// The dtype and the number of elements of each.
    buckets: Vec<(DType, usize)>,
    pub layouts: Vec<Layout>,
    /// Each tensor's bucket, and its start there.
    places: Vec<(usize, usize)>,
}

fn padded_len(layout: Layout) -> usize {
    layout.len().next_multiple_of(ALIGNMENT)
}

impl Buckets {
    /// Only a bucket of one tensor exceeds `bucket_bytes` by more than its padding.
    pub fn new(layouts: Vec<Layout>, ranks: usize, bucket_bytes: usize) -> Self {
        let mut buckets = Vec::<(DType, usize)>::new();
        let place = |&layout: &Layout| {
            let (dtype, len) = (layout.dtype(), padded_len(layout));
            let fits = |&bucket: &usize| buckets[bucket].1 + len <= bucket_bytes / dtype.size();
            let bucket =
                buckets.iter().rposition(|bucket| bucket.0 == dtype).filter(fits).unwrap_or_else(|| {
                    buckets.push((dtype, 0));
                    buckets.len() - 1
                });
            buckets[bucket].1 += len;
            (bucket, buckets[bucket].1 - len)
        };
        let places = layouts.iter().map(place).collect();
        buckets.iter_mut().for_each(|(_, len)| *len = len.next_multiple_of(ranks * ALIGNMENT));
        Self { ranks, buckets, layouts, places }
    }

    /// A buffer of zeros for each bucket.
    pub fn allocate(&self, device: &Device) -> Result<Vec<Tensor>> {
        self.buckets.iter().map(|&(dtype, len)| device.zeros(Layout::new(dtype, &[len])?)).collect()
    }

    /// The elements of tensor `index` that `rank` steps.
    pub fn run(&self, index: usize, rank: usize) -> Range<usize> {
        let (bucket, start) = self.places[index];
        let shard_len = self.buckets[bucket].1 / self.ranks;
        let bound = |rank: usize| (rank * shard_len).saturating_sub(start).min(self.layouts[index].len());
        bound(rank)..bound(rank + 1)
    }

    /// The [`run`](Self::run) of each tensor, in `shards` that are this rank's part of each bucket.
    pub fn runs_in<'a>(&self, shards: &[View<'a>], rank: usize) -> Result<Vec<View<'a>>> {
        let run = |(index, &(bucket, start)): (usize, &(usize, usize))| {
            let (shard, len) = (shards[bucket], self.run(index, rank).len());
            let shard_len = shard.layout().len();
            shard.narrow(0, start.saturating_sub(rank * shard_len).min(shard_len), len)
        };
        self.places.iter().enumerate().map(run).collect()
    }

    /// Each tensor in its own shape.
    pub fn tensors<'a>(&self, buffers: &'a [Tensor]) -> Result<Vec<View<'a>>> {
        let tensor = |(&(bucket, start), layout): (&(usize, usize), &Layout)| {
            buffers[bucket].view().narrow(0, start, layout.len())?.reshape(layout.shape())
        };
        self.places.iter().zip(&self.layouts).map(tensor).collect()
    }

    /// See [`tensors`](Self::tensors).
    pub fn tensors_mut<'a>(&self, buffers: &'a mut [Tensor]) -> Result<Vec<ViewMut<'a>>> {
        let mut rests: Vec<_> = buffers.iter_mut().map(|buffer| Some(buffer.view_mut())).collect();
        let tensor = |(&(bucket, _), &layout): (&(usize, usize), &Layout)| {
            let rest = rests[bucket].take().expect("the rest is put back");
            let (room, rest) = rest.split_at(0, padded_len(layout))?;
            rests[bucket] = Some(rest);
            room.narrow(0, 0, layout.len())?.reshape(layout.shape())
        };
        self.places.iter().zip(&self.layouts).map(tensor).collect()
    }

    /// The [`run`](Self::run) of each tensor, as a vector.
    pub fn runs<'a>(&self, buffers: &'a mut [Tensor], rank: usize) -> Result<Vec<ViewMut<'a>>> {
        let run = |(index, tensor): (usize, ViewMut<'a>)| {
            let (len, run) = (tensor.layout().len(), self.run(index, rank));
            tensor.reshape(&[len])?.narrow(0, run.start, run.len())
        };
        self.tensors_mut(buffers)?.into_iter().enumerate().map(run).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_runs_tile_each_tensor_and_are_balanced() {
        let lens = [1, 0, 70_001, 2, 333, 4096, 9000, 63];
        let layout = |(index, len)| Layout::new([DType::F32, DType::Bf16][index % 3 / 2], &[len]).unwrap();
        for (ranks, bucket_bytes) in [(1, 4), (2, 20_000), (3, 20_000), (7, 1 << 20)] {
            let buckets =
                Buckets::new(lens.into_iter().enumerate().map(layout).collect(), ranks, bucket_bytes);
            for (index, len) in lens.into_iter().enumerate() {
                assert!((0..ranks).flat_map(|rank| buckets.run(index, rank)).eq(0..len));
            }
            let most = lens.iter().sum::<usize>() / ranks + lens.len() * ALIGNMENT;
            for rank in 0..ranks {
                assert!((0..lens.len()).map(|index| buckets.run(index, rank).len()).sum::<usize>() <= most);
            }
        }
    }
}
