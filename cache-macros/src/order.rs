//! The attributes mean the same in whichever order they are written.
//!
//! The first to expand ends up innermost, so each moves itself after those that belong inside it.
//! A hit then takes no permit, and neither a hit nor a refused call invalidates anything.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident};
use syn::{Attribute, ItemFn, parse_quote};

use crate::syntax::core;

const INNERMOST_FIRST: [&str; 3] = ["invalidates", "limited", "cached"];

/// The item with this attribute put back on it further down, if it must not expand yet.
pub(crate) fn defer(name: &str, options: &TokenStream, item: &TokenStream) -> Option<TokenStream> {
    let mut item: ItemFn = syn::parse2(item.clone()).ok()?;
    let belongs_inside = |attr: &Attribute| {
        let mut inner = INNERMOST_FIRST.iter().take_while(|inner| **inner != name);
        attr.path().segments.last().is_some_and(|last| inner.any(|inner| last.ident == inner))
    };
    let after = item.attrs.iter().rposition(belongs_inside)?;
    let (core, name) = (core(Span::call_site()), format_ident!("{name}"));
    item.attrs.insert(after + 1, parse_quote!(#[#core::#name(#options)]));
    Some(item.into_token_stream())
}
