//! `#[cached]`: the function's new body, and its sibling.

mod background;
mod detach;
mod handler;
mod key;
mod keyed;
mod options;
mod preload;
mod site;

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::{Error, Ident, ItemFn, LitStr, Result};

use self::key::Key;
use self::options::Cached;
use self::site::Site;
use crate::function::Function;
use crate::part::text_of;
use crate::syntax::{find_word, runtime};

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    try_expand(options.clone(), item.clone())
        .unwrap_or_else(|error| fallback(&error, options, item))
}

fn try_expand(options: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let mut function = Function::parse("cached", item)?;
    let cached = Cached::new(syn::parse2(options)?)?;
    crate::transaction::refuse(
        &function,
        cached.given.name("autocommit").is_some(),
        "what a transaction reads may never be committed, so it must not be cached",
    )?;
    handler::refuse(&cached.given, &function)?;
    function.bind_whole();
    let key = Key::new(&cached.given, &function)?;
    match cached.given.value("cache") {
        Some(cache) => keyed::with_cache(&cached, &function, &key, cache),
        None if cached.strategy == "preload" => {
            preload::expand(&function, &key, &Site::new(&cached, &function, &key)?)
        }
        None => keyed::with_site(&cached, &function, &key, &Site::new(&cached, &function, &key)?),
    }
}

/// The function as it was, and a sibling whose type is the error. So the mistake gives one error,
/// and the code that uses either gives none.
fn fallback(error: &Error, options: TokenStream, item: TokenStream) -> TokenStream {
    let error = error.to_compile_error();
    match syn::parse2::<ItemFn>(item.clone()) {
        Ok(function)
            if find_word(options, &|word| word == "cache").is_none()
                && find_word(&function.sig, &|word| word == "async_trait").is_none() =>
        {
            let (vis, name) = (&function.vis, sibling_name(&function));
            quote!(#item #[allow(dead_code, missing_docs)] #vis fn #name() -> <[(); #error] as ::core::iter::IntoIterator>::Item { loop {} })
        }
        _ => quote!(#error #item),
    }
}

fn sibling_name(function: &ItemFn) -> Ident {
    format_ident!(
        "{}_cache",
        function.sig.ident,
        span = Span::call_site().located_at(function.sig.ident.span())
    )
}

/// An expression that tells `cache-core` which function it is in.
pub(crate) fn origin(function: &Function, name: Option<&LitStr>, may_clash: bool) -> TokenStream {
    let (rt, function) = (runtime(Span::call_site()), text_of(&function.item.sig.ident));
    let name = name.map_or(quote!(None), |name| quote!(Some(#name)));
    let register = may_clash.then(|| quote!(#rt::inventory::submit!(#rt::Registration(nested));));
    quote!(({
        fn nested() -> #rt::Origin {
            #rt::Origin {
                nested: ::core::any::type_name_of_val(&nested),
                function: #function,
                name: ::core::option::Option::#name,
                place: (::core::file!(), ::core::line!(), ::core::column!()),
            }
        }
        #register
        nested()
    }))
}
