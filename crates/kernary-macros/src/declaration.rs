//! Reading the struct that declares an op.

use proc_macro2::{Group, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::{Attribute, Data, DeriveInput, Error, Field, Ident, LitStr, Meta, Result, Token, Type, Visibility};

const OPTIONS: [&str; 5] = ["formula", "program", "check", "check_scalars", "no_new"];
/// The rules that take any number of arguments.
const VARIADIC: [&str; 3] = ["dtypes", "needs", "shape"];

pub(crate) struct Op {
    pub name: LitStr,
    options: Vec<Ident>,
    pub attributes: Vec<Attribute>,
    pub visibility: Visibility,
    pub builder: Ident,
    pub slots: Vec<Slot>,
}

pub(crate) struct Slot {
    pub field: Ident,
    pub constant: Ident,
    pub docs: Vec<Attribute>,
    pub kind: Kind,
    pub has_method: bool,
    pub holds_labels: bool,
    /// The length of a short vector, whose elements a formula takes one by one.
    pub len: Option<TokenStream>,
    /// Calls of `Rule`'s methods.
    pub rules: Vec<TokenStream>,
}

pub(crate) enum Kind {
    Tensors {
        access: Ident,
        is_list: bool,
        is_required: bool,
    },
    /// With the arguments of `default`.
    Scalar(TokenStream),
    Integer(TokenStream),
    Flag,
    Choice(Box<Type>),
}

impl Op {
    pub fn parse(options: TokenStream, item: DeriveInput) -> Result<Self> {
        let read_options = |input: ParseStream<'_>| {
            let (name, mut options) = (input.parse()?, Vec::<Ident>::new());
            while input.parse::<Option<Token![,]>>()?.is_some() && !input.is_empty() {
                options.push(input.parse()?);
            }
            Ok((name, options))
        };
        let (name, options) = read_options.parse2(options)?;
        if let Some(unknown) = options.iter().find(|option| !OPTIONS.iter().any(|known| option == known)) {
            return Err(Error::new_spanned(unknown, format!("an op's options are {OPTIONS:?}")));
        }
        let Data::Struct(data) = item.data else { unreachable!("`sharing` lets only structs through") };
        let names = Vec::from_iter(data.fields.iter().filter_map(|field| field.ident.clone()));
        let slots = data.fields.iter().map(|field| Slot::parse(field, &names)).collect::<Result<_>>()?;
        Ok(Self { name, options, attributes: item.attrs, visibility: item.vis, builder: item.ident, slots })
    }

    pub fn option(&self, name: &str) -> Option<&Ident> {
        self.options.iter().find(|option| *option == name)
    }
}

impl Slot {
    fn parse(field: &Field, names: &[Ident]) -> Result<Self> {
        let name = field.ident.clone().ok_or_else(|| Error::new_spanned(field, "a slot needs a name"))?;
        let (docs, others): (Vec<_>, Vec<_>) =
            field.attrs.iter().cloned().partition(|it| it.path().is_ident("doc"));
        let mut listed = Vec::new();
        for attribute in others {
            if !attribute.path().is_ident("slot") {
                return Err(Error::new_spanned(attribute, "a slot's rules go in `#[slot(..)]`"));
            }
            listed.extend(attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)?);
        }
        let (mut rules, mut default, mut len, mut has_method, mut holds_labels) =
            (vec![], None, None, true, false);
        for meta in &listed {
            let rule = meta.path().require_ident()?;
            let arguments = match meta {
                Meta::Path(_) => TokenStream::new(),
                _ => with_constants(meta.require_list()?.tokens.clone(), names),
            };
            holds_labels |= rule == "labels";
            len = len.or((rule == "vector").then(|| arguments.clone()));
            match &*rule.to_string() {
                "default" => default = Some(arguments),
                "no_method" => has_method = false,
                name if VARIADIC.contains(&name) => rules.push(quote!(.#rule(&[#arguments]))),
                _ => rules.push(quote!(.#rule(#arguments))),
            }
        }
        let kind = Kind::parse(&field.ty, default)?;
        Ok(Self { constant: constant(&name), field: name, docs, kind, has_method, holds_labels, len, rules })
    }

    pub fn is_required(&self) -> bool {
        matches!(self.kind, Kind::Tensors { is_required: true, .. })
    }
}

impl Kind {
    fn parse(ty: &Type, default: Option<TokenStream>) -> Result<Self> {
        let written = ty.to_token_stream().to_string().replace(' ', "");
        fn within<'a>(wrapper: &str, text: &'a str) -> Option<&'a str> {
            text.strip_prefix(wrapper)?.strip_prefix('<')?.strip_suffix('>')
        }
        let optional = within("Option", &written);
        let list = within("Vec", optional.unwrap_or(&written));
        let tensors = |access: &str| Self::Tensors {
            access: format_ident!("{access}"),
            is_list: list.is_some(),
            is_required: optional.is_none(),
        };
        let mistake = |message| Err(Error::new_spanned(ty, message));
        match (list.or(optional).unwrap_or(&written), default) {
            ("Input", None) => Ok(tensors("Read")),
            ("Output", None) => Ok(tensors("Write")),
            ("Update", None) => Ok(tensors("Update")),
            _ if list.or(optional).is_some() => {
                mistake("only a tensor, with no default, may be optional or a list")
            }
            ("f64", Some(default)) => Ok(Self::Scalar(default)),
            ("i64", Some(default)) => Ok(Self::Integer(default)),
            ("f64", None) => {
                mistake("a scalar needs a default and a domain, as in `#[slot(default(1.0, Finite))]`")
            }
            ("i64", None) => mistake("an integer needs a default, as in `#[slot(default(0))]`"),
            (_, Some(_)) => mistake("only an `f64` or an `i64` takes a default"),
            ("bool", None) => Ok(Self::Flag),
            (_, None) => Ok(Self::Choice(Box::new(ty.clone()))),
        }
    }
}

fn constant(field: &Ident) -> Ident {
    Ident::new(&field.unraw().to_string().to_uppercase(), field.span())
}

/// `tokens`, with each slot's constant in place of its name.
fn with_constants(tokens: TokenStream, names: &[Ident]) -> TokenStream {
    let replaced = |token| match token {
        TokenTree::Ident(name) if names.contains(&name) => constant(&name).into(),
        TokenTree::Group(group) => {
            Group::new(group.delimiter(), with_constants(group.stream(), names)).into()
        }
        other => other,
    };
    tokens.into_iter().map(replaced).collect()
}
