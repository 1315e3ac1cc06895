//! Refuses an axum handler. The usual advice for an argument that is not `Serialize` is to skip it,
//! and for the extractor of a caller's identity that would give one caller another's response.

use syn::{Error, Pat, Result, Type};

use crate::attr::Given;
use crate::function::{Arg, Function};
use crate::syntax::{find_word, ungroup_type};

const EXTRACTORS: &[&str] = &[
    "State",
    "Path",
    "Query",
    "Json",
    "Form",
    "Extension",
    "TypedHeader",
    "ConnectInfo",
    "OriginalUri",
    "RawQuery",
];

/// Whether it is written as axum's extractors are. A type of the user's own may have such a name too.
fn is_extractor(arg: &Arg) -> bool {
    let Type::Path(ty) = ungroup_type(&arg.ty) else { return false };
    let (first, last) = (ty.path.segments.first(), ty.path.segments.last());
    let is_unwrapped = matches!(arg.pattern, Pat::TupleStruct(_));
    first.is_some_and(|first| first.ident == "axum")
        || last.is_some_and(|last| {
            last.ident == "HeaderMap"
                || is_unwrapped && EXTRACTORS.iter().any(|name| last.ident == name)
        })
}

pub(super) fn refuse(given: &Given, function: &Function) -> Result<()> {
    let is_skipped = |name: &syn::Ident| {
        given.list("skip").iter().any(|skipped| crate::syntax::ident_of(skipped) == Some(name))
    };
    let is_in_key =
        |arg: &&Arg| given.name("key").is_none() && !arg.bindings.iter().all(is_skipped);
    let has_extractors = function.args.iter().any(is_extractor);
    let is_response = |word: &syn::Ident| {
        word == "IntoResponse"
            || has_extractors && ["Json", "Html", "Response"].iter().any(|name| word == name)
    };
    if function.args.iter().filter(is_in_key).any(is_extractor)
        || given.name("local").is_none() && find_word(&function.output, &is_response).is_some()
    {
        return Err(Error::new_spanned(
            &function.item.sig.ident,
            "this is an axum handler; cache its route with `cache_tower::CacheLayer`, whose `Audience` says who may share a response, or put `#[cached]` on a function that it calls",
        ));
    }
    Ok(())
}
