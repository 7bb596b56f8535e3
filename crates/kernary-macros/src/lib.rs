//! The attribute behind `kernary::op`, which has its documentation.

mod declaration;
mod items;
mod sharing;

use proc_macro::TokenStream;
use sharing::Expansion;

#[allow(missing_docs, reason = "documented where it is re-exported")]
#[proc_macro_attribute]
pub fn op(options: TokenStream, item: TokenStream) -> TokenStream {
    let items = sharing::expand(options.into(), item.into()).and_then(|expansion| match expansion {
        Expansion::Deferred(call) => Ok(call),
        Expansion::Whole(options, item, offer) => {
            Ok([items::of(&declaration::Op::parse(options, *item)?), offer].into_iter().collect())
        }
    });
    items.unwrap_or_else(syn::Error::into_compile_error).into()
}
