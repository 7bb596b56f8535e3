//! The attribute behind `kernary::op`, which has its documentation.

mod declaration;
mod items;

use proc_macro::TokenStream;

#[allow(missing_docs, reason = "documented where it is re-exported")]
#[proc_macro_attribute]
pub fn op(options: TokenStream, item: TokenStream) -> TokenStream {
    let op = declaration::Op::parse(options.into(), item.into());
    op.map_or_else(syn::Error::into_compile_error, |op| items::of(&op)).into()
}
