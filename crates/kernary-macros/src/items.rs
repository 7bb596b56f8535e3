//! The items that a declaration stands for.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::Error;
use syn::ext::IdentExt;

use crate::declaration::{Kind, Op, Slot};

pub(crate) fn of(op: &Op) -> TokenStream {
    let terms = op.option("formula").map(|_| terms(op));
    [definition(op), builder(op), args(op)].into_iter().chain(terms).collect()
}

/// A constant for each slot, and `OP`.
fn definition(op @ Op { name, visibility, slots, .. }: &Op) -> TokenStream {
    let constants = slots.iter().enumerate().map(|(index, slot @ Slot { docs, constant, field, .. })| {
        let kind = match &slot.kind {
            Kind::Tensors { access, is_list: false, .. } => quote!(Tensor(Access::#access)),
            Kind::Tensors { access, is_list: true, .. } => quote!(List(Access::#access)),
            Kind::Scalar(default) => quote!(Scalar(#default)),
            Kind::Integer(default) => quote!(Integer(#default)),
            Kind::Flag => quote!(Choice(&["false", "true"])),
            Kind::Choice(names) => quote!(Choice(<#names>::NAMES)),
        };
        let (field, is_required) = (field.unraw().to_string(), slot.is_required());
        quote! {
            #(#docs)*
            #visibility const #constant: kernary::backend::Slot = {
                use kernary::backend::{Access, Domain::*, Slot, SlotKind};
                Slot::new(concat!(module_path!(), "::", #name), #index, #field, SlotKind::#kind, #is_required)
            };
        }
    });
    let (listed, rules) = (slots.iter().map(|slot| &slot.constant), slots.iter().map(|slot| &slot.rules));
    let [check, check_scalars, formula, program] =
        ["check", "check_scalars", "formula", "program"].map(|name| op.option(name).into_iter());
    quote! {
        #(#constants)*

        /// The op's definition.
        #visibility static OP: kernary::backend::OpDef = {
            use kernary::{DType::{self, *}, backend::{Dims::*, OpDef, Rule}};
            OpDef::new(#name, &[#(#listed),*], &[#(Rule::ANY #(#rules)*),*])
                #(.with_check(#check))*
                #(.with_scalar_check(#check_scalars))*
                #(.with_formula(|tracer| #formula(Terms::of(tracer))))*
                #(.with_program(#program))*
        };
    }
}

/// The type of the builder's argument for a slot, and the call of `Call`'s method that sets it.
fn setter(Slot { field, constant, kind, .. }: &Slot) -> [TokenStream; 2] {
    match kind {
        Kind::Tensors { access, is_list, .. } => {
            let role = if access == "Read" { "Input" } else { "Output" };
            let method = format_ident!("{}{}", role.to_lowercase(), if *is_list { "s" } else { "" });
            let role = format_ident!("{role}");
            let one = quote!(Into<kernary::#role<'a>>);
            let argument = if *is_list { quote!(impl IntoIterator<Item: #one>) } else { quote!(impl #one) };
            [argument, quote!(#method(#constant, #field))]
        }
        Kind::Scalar(_) => [quote!(f64), quote!(scalar(#constant, #field))],
        Kind::Integer(_) => [quote!(i64), quote!(integer(#constant, #field))],
        Kind::Flag => [quote!(bool), quote!(integer(#constant, #field.into()))],
        Kind::Choice(names) => [quote!(#names), quote!(integer(#constant, #field as i64))],
    }
}

fn builder(op @ Op { attributes, visibility, builder, slots, .. }: &Op) -> TokenStream {
    let required = || slots.iter().filter(|slot| slot.is_required());
    let new = op.option("no_new").is_none().then(|| {
        let (types, calls): (Vec<_>, Vec<_>) = required().map(|slot| setter(slot).into()).unzip();
        let fields = required().map(|slot| &slot.field);
        let described = required().flat_map(|Slot { field, docs, .. }| {
            let heading = format!(" - `{field}`:");
            quote!(#[doc = #heading] #(#docs)*)
        });
        quote! {
            /// A call with the required arguments, and every option at its default.
            ///
            #(#described)*
            #[allow(clippy::too_many_arguments, clippy::doc_lazy_continuation)]
            pub fn new(#(#fields: #types),*) -> Self {
                Self(kernary::Call::new(&OP) #(.#calls)*)
            }
        }
    });
    let methods = slots.iter().filter(|slot| slot.has_method && !slot.is_required()).map(|slot| {
        let (Slot { docs, field, .. }, [ty, call]) = (slot, setter(slot));
        quote! {
            #(#docs)*
            pub fn #field(self, #field: #ty) -> Self {
                Self(self.0.#call)
            }
        }
    });
    quote! {
        #(#attributes)*
        #[derive(Debug)]
        #[must_use = "a call does nothing until a device runs it"]
        #visibility struct #builder<'a>(pub(crate) kernary::Call<'a>);

        #[allow(dead_code)]
        impl<'a> #builder<'a> {
            #new
            #(#methods)*
        }

        impl<'a> From<#builder<'a>> for kernary::Call<'a> {
            fn from(builder: #builder<'a>) -> Self {
                builder.0
            }
        }
    }
}

/// The type and value of a slot whose value is part of `problem`, unless it is a tensor.
fn setting(Slot { constant, kind, .. }: &Slot, problem: &TokenStream) -> Option<[TokenStream; 2]> {
    match kind {
        Kind::Tensors { .. } | Kind::Scalar(_) => None,
        Kind::Integer(_) => Some([quote!(i64), quote!(#problem.integer(#constant))]),
        Kind::Flag => Some([quote!(bool), quote!(#problem.has(#constant))]),
        Kind::Choice(names) => Some([quote!(#names), quote!(<#names>::of(#problem, #constant))]),
    }
}

fn args(Op { visibility, slots, .. }: &Op) -> TokenStream {
    let methods = slots.iter().filter_map(|slot @ Slot { docs, field, constant, .. }| {
        let [ty, value] = match slot.kind {
            Kind::Tensors { is_list: true, .. } => {
                [quote!(&'p [kernary::backend::Operand]), quote!(self.0.operands(#constant))]
            }
            Kind::Tensors { is_required: true, .. } => {
                [quote!(kernary::Layout), quote!(self.0.layout(#constant))]
            }
            Kind::Tensors { .. } => [quote!(Option<kernary::Layout>), quote!(self.0.optional(#constant))],
            _ => setting(slot, &quote!(self.0))?,
        };
        Some(quote! {
            #(#docs)*
            pub fn #field(self) -> #ty {
                #value
            }
        })
    });
    quote! {
        /// For kernels: the layouts and options in a problem of this op.
        #[derive(Clone, Copy, Debug)]
        #visibility struct Arguments<'p>(pub &'p kernary::backend::Problem);

        #[allow(dead_code)]
        impl<'p> Arguments<'p> {
            #(#methods)*
        }
    }
}

/// What the formula is given.
fn terms(Op { slots, .. }: &Op) -> TokenStream {
    let typed = slots.iter().map(|slot @ Slot { constant, .. }| {
        let term = |ty, method| match &slot.len {
            Some(len) => (
                quote!([kernary::formula::#ty<'f>; #len]),
                quote!(std::array::from_fn(|at| tracer.#method(#constant, at))),
            ),
            None => (quote!(kernary::formula::#ty<'f>), quote!(tracer.#method(#constant, 0))),
        };
        match &slot.kind {
            Kind::Tensors { is_list: false, access, is_required } if access == "Read" => {
                let (ty, value) = match slot.holds_labels {
                    true => (quote!(kernary::formula::Labels<'f>), quote!(tracer.labels(#constant))),
                    false => term(quote!(Float), quote!(input)),
                };
                let optional = (quote!(Option<#ty>), quote!(tracer.problem().has(#constant).then(|| #value)));
                if *is_required { (ty, value) } else { optional }
            }
            Kind::Tensors { is_list: false, access, .. } if access == "Write" => {
                term(quote!(Out), quote!(output))
            }
            Kind::Scalar(_) => (quote!(kernary::formula::Float<'f>), quote!(tracer.scalar(#constant))),
            _ => {
                let mistake =
                    Error::new_spanned(&slot.field, "a formula takes no list and updates no tensor");
                setting(slot, &quote!(tracer.problem()))
                    .map_or((quote!(()), mistake.into_compile_error()), Into::into)
            }
        }
    });
    let (types, values): (Vec<_>, Vec<_>) = typed.unzip();
    let fields = Vec::from_iter(slots.iter().map(|slot| &slot.field));
    quote! {
        /// The op's arguments, as its formula sees them.
        #[derive(Clone, Copy)]
        struct Terms<'f> {
            #(#fields: #types),*
        }

        impl<'f> Terms<'f> {
            fn of(tracer: &'f kernary::formula::Tracer<'f>) -> Self {
                Self { #(#fields: #values),* }
            }
        }
    }
}
