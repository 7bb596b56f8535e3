//! Slots that one op takes from another, as in `rms_norm: slots![eps, offset]`.
//!
//! An attribute sees only its own item. So each op leaves a macro, which applies `op` again to another op's struct,
//! with its own fields in braces before the options.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::quote;
use syn::punctuated::Punctuated;
use syn::{Data, DataStruct, DeriveInput, Error, Field, Fields, FieldsNamed, Ident, Result, Token, Type};

pub(crate) enum Expansion {
    /// The options, the struct with all its slots, and the macro that hands them on.
    Whole(TokenStream, Box<DeriveInput>, TokenStream),
    /// A call of the macro of the next op that has some.
    Deferred(TokenStream),
}

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> Result<Expansion> {
    let (mut item, mut options) = (syn::parse2::<DeriveInput>(item)?, options.into_iter().peekable());
    let Data::Struct(DataStruct { fields: Fields::Named(fields), .. }) = &mut item.data else {
        return Err(Error::new_spanned(item.ident, "an op is a struct with a field for each slot"));
    };
    let is_braced =
        |token: &TokenTree| matches!(token, TokenTree::Group(it) if it.delimiter() == Delimiter::Brace);
    if let Some(given) = options.next_if(is_braced) {
        take_first(fields, &syn::parse2(given.into())?)?;
    }
    let options = TokenStream::from_iter(options);
    if let Some(module) = fields.named.iter().find(|field| listed(field).is_some()).map(|it| it.ident.clone())
    {
        return Ok(Expansion::Deferred(quote!(super::#module::with_slots! { (#options) #item })));
    }
    let offer = quote! {
        #[allow(unused_macros)]
        macro_rules! with_slots {
            (($($options:tt)*) $($item:tt)*) => { #[kernary::op(#fields $($options)*)] $($item)* };
        }
        #[allow(unused_imports)]
        pub(crate) use with_slots;
    };
    Ok(Expansion::Whole(options, item.into(), offer))
}

fn listed(field: &Field) -> Option<Result<Punctuated<Ident, Token![,]>>> {
    let Type::Macro(list) = &field.ty else { return None };
    list.mac.path.is_ident("slots").then(|| list.mac.parse_body_with(Punctuated::parse_terminated))
}

/// Replaces the first list in `fields` by those of `source` that it names.
fn take_first(fields: &mut FieldsNamed, source: &FieldsNamed) -> Result<()> {
    let mut all = Vec::from_iter(std::mem::take(&mut fields.named));
    if let Some((place, names)) = all.iter().enumerate().find_map(|(place, it)| Some((place, listed(it)?))) {
        if let Some(attribute) = all[place].attrs.first() {
            return Err(Error::new_spanned(attribute, "these slots keep the docs and rules of their op"));
        }
        let copy = |name: Ident| match source.named.iter().find(|it| it.ident.as_ref() == Some(&name)) {
            Some(field) => Ok(Field { ident: Some(name), ..field.clone() }),
            None => Err(Error::new_spanned(name, "that op has no such slot")),
        };
        let copies = names?.into_iter().map(copy).collect::<Result<Vec<_>>>()?;
        all.splice(place..=place, copies);
    }
    fields.named.extend(all);
    Ok(())
}
