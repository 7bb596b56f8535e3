//! The host side of `fp6_round_rows.cu`.

use kernary_core::backend::MAX_ALIGNMENT;
use kernary_core::ops::fp6_gemm::X;

use super::fp6_gemm::Product;
use crate::{Arch, Launch, Recipe, Source, fields};

/// Of the columns in a rounded row.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// Their own.
    Plain,
    /// That in which lanes hold a packed weight's columns.
    OfQuads,
}

/// Starts a recipe with `x` as dense rows of E4M3 and an f32 scale for each, at these offsets in scratch.
pub(super) fn round_rows(
    arch: &Arch,
    product: Product,
    x_stride: usize,
    [codes, scales]: [usize; 2],
    order: Order,
) -> Recipe {
    let k = product.k();
    let threads = (k / 32).next_power_of_two().clamp(arch.wave, 1024);
    let source = Source::portable("fp6_round_rows.cu")
        .dtype("T", product.dtype())
        .number("THREADS", threads)
        .flag("IN_ORDER_OF_QUADS", order == Order::OfQuads);
    Recipe::of(source, &[Launch::new("fp6_round_rows", product.tokens(), threads)], move |args| {
        let x = fields! { data: args.address(X), stride: x_stride };
        let codes = fields! { data: args.scratch(codes), stride: k };
        fields! { x, codes, scales: args.scratch(scales), k }
    })
}

/// The same for a recipe that has nothing else in scratch. The codes come first, and it gives the scales' offset.
pub fn round_rows_alone(arch: &Arch, product: Product, x_stride: usize, order: Order) -> (Recipe, usize) {
    let scales = (product.tokens() * product.k()).next_multiple_of(MAX_ALIGNMENT);
    let recipe = round_rows(arch, product, x_stride, [0, scales], order);
    (recipe.scratch(scales + product.tokens() * size_of::<f32>()), scales)
}
