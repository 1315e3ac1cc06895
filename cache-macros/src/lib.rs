//! The attribute macros of `cache-core`, which re-exports them and has their options.
//!
//! Each one parses, validates, and expands to calls on `cache-core`. None holds run-time logic.

mod attr;
mod cached;
mod function;
mod invalidates;
mod limited;
mod manual;
mod order;
mod part;
mod syntax;
mod tags;
mod transaction;

use proc_macro::TokenStream;
use quote::quote;

use crate::function::Function;

/// Import it as `cache_core::cached`.
#[proc_macro_attribute]
pub fn cached(options: TokenStream, item: TokenStream) -> TokenStream {
    let (options, item) = (options.into(), item.into());
    order::defer("cached", &options, &item).unwrap_or_else(|| cached::expand(options, item)).into()
}

/// Import it as `cache_core::invalidates`.
#[proc_macro_attribute]
pub fn invalidates(options: TokenStream, item: TokenStream) -> TokenStream {
    wrap("invalidates", options, item, invalidates::expand)
}

/// Import it as `cache_core::limited`.
#[proc_macro_attribute]
pub fn limited(options: TokenStream, item: TokenStream) -> TokenStream {
    wrap("limited", options, item, limited::expand)
}

/// A part of the manual, for the rustdoc of `cache-core`.
#[doc(hidden)]
#[proc_macro]
pub fn manual(input: TokenStream) -> TokenStream {
    manual::expand(input.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

type Expand = fn(attr::Options, Function) -> syn::Result<proc_macro2::TokenStream>;

/// On an error the function is emitted as it was, so that its callers add no errors of their own.
fn wrap(name: &str, options: TokenStream, item: TokenStream, expand: Expand) -> TokenStream {
    let (options, item) = (options.into(), item.into());
    if let Some(deferred) = order::defer(name, &options, &item) {
        return deferred.into();
    }
    let expansion = Function::parse(name, item.clone())
        .and_then(|function| expand(syn::parse2(options)?, function));
    expansion
        .unwrap_or_else(|error| {
            let error = error.into_compile_error();
            quote!(#error #item)
        })
        .into()
}
