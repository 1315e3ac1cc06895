//! The refresh of a stale value, which runs the body in the background with copies of the arguments.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{Ident, Result};

use super::detach;
use super::key::Batch;
use crate::function::{Arg, Function};
use crate::syntax::{RenameSelf, hidden, runtime};

/// Statements that bind the key's variables, and the arguments of `Engine::call`.
type Recheck = Option<(TokenStream, TokenStream)>;

/// Statements that copy the arguments, and those that give the copies the arguments' names again.
fn copy(
    function: &Function,
    is_included: impl Fn(&Arg) -> bool,
) -> Result<(TokenStream, TokenStream)> {
    let (mut own, mut rename) = (TokenStream::new(), TokenStream::new());
    for (arg, copy) in
        function.args.iter().zip(detach::copies(function)).filter(|(arg, _)| is_included(arg))
    {
        let ((owned, lent), name) = (detach::own(arg, &copy)?, &arg.name);
        own.extend(quote!(let #copy = #owned;));
        rename.extend(quote!(let #name = #lent;));
    }
    Ok((own, rename))
}

/// All that follows the miss of one call.
pub(super) fn of_call(
    function: &Function,
    ok: &TokenStream,
    recheck: Recheck,
    stale_if: &TokenStream,
) -> Result<TokenStream> {
    let (rt, closure, (own, rename)) =
        (runtime(Span::call_site()), detach::closure(function)?, copy(function, |_| true)?);
    let [miss, value, body, next, ticket] = ["miss", "value", "body", "next", "ticket"].map(hidden);
    let names = function.args.iter().map(|arg| &arg.name);
    let output = function.inferable_output();
    let load = quote!(load::<#output, _>(#body(#(#names),*), #stale_if, ::core::option::Option::None).await);
    let recheck = recheck.map(|(bind, arguments)| {
        quote!({
            #bind
            if !#ticket.is_for(&#ticket.engine().call(#arguments)) {
                return;
            }
        })
    });
    let task = RenameSelf::default()
        .tokens(quote!(#rename #recheck let _ = #rt::Miss::of_ticket(#ticket).like(#miss).#load;));
    Ok(quote! {
        let #body = #closure;
        #[allow(clippy::used_underscore_binding, clippy::redundant_locals)]
        match #miss.or_stale().await {
            #rt::Begun::Stale(#value, #next) => {
                let #miss = #rt::type_of(&#value);
                #own
                #rt::refresh(#next, move |#ticket| async move { #task });
                #ok
            }
            #rt::Begun::Other(#next) => #next.#load,
        }
    })
}

/// Refreshes the stale ids of a batch together.
pub(super) fn of_batch(
    function: &Function,
    (batch, id): (&Batch<'_>, &Ident),
    recheck: Recheck,
    stale_if: &TokenStream,
) -> Result<TokenStream> {
    let (own, rename) = copy(function, |arg| arg.name != batch.arg.name)?;
    let [reload, body, missing, turns] = ["reload", "body", "missing", "turns"].map(hidden);
    let (names, list, ids) =
        (function.args.iter().map(|arg| &arg.name), batch.bind_ids(&missing), &batch.arg.name);
    let recheck = recheck.map(|(bind, arguments)| {
        quote!({
            #bind
            if !#turns.are_for(#ids.iter().map(|#id| #turns.engine().call(#arguments))) {
                return ::core::option::Option::None;
            }
        })
    });
    let task = RenameSelf::default().tokens(quote!(let _ = &#turns; #rename #list #recheck ::core::option::Option::Some(#body(#(#names),*).await)));
    Ok(quote! {
        #[allow(clippy::used_underscore_binding, clippy::redundant_locals)]
        if let ::core::option::Option::Some(#reload) = #reload {
            #own
            #reload.spawn(move |#missing, #turns| async move { #task }, #stale_if);
        }
    })
}
