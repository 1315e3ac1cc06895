//! The expansion for every strategy that has keys.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Expr, Result, Type};

use super::key::{Batch, Key};
use super::{Cached, Site, detach};
use crate::function::Function;
use crate::syntax::{core, hidden, hidden_at, runtime, ungroup_type};

/// Expressions that reach the cache, given the key's variables.
struct Access {
    /// Statements that come before the others.
    prelude: TokenStream,
    /// An `Option` of the value.
    hit: TokenStream,
    engine: TokenStream,
    call: TokenStream,
}

pub(super) fn with_site(
    cached: &Cached,
    function: &Function,
    key: &Key<'_>,
    site: &Site,
) -> Result<TokenStream> {
    let (core, rt) = (core(Span::call_site()), runtime(Span::call_site()));
    let Site { value, declare, name, bind, .. } = site;
    let (variables, tagger) = (key.variables(), key.tagger());
    let checks = variables.iter().zip(&key.parts).map(|(variable, part)| {
        let span = Span::call_site().located_at(part.span);
        let (rt, mut variable) = (runtime(span), variable.clone());
        variable.set_span(variable.span().located_at(span));
        quote_spanned!(span=> #rt::check_part(#variable))
    });
    let parts = checks.zip(&variables).map(|(check, variable)| {
        quote!({
            #[allow(unused_imports)]
            use #rt::{DoesNotSerialize as _, Serializes as _};
            #check;
            (&#rt::Maybe(#variable)).part()
        })
    });
    let (parts, engine, call) =
        (quote!(&#rt::Parts((#(#parts,)*))), hidden("engine"), hidden("call"));
    let access = Access {
        prelude: declare.clone(),
        hit: quote!(#name.peek(|#engine| #rt::hit::<#value>(#engine, #parts, #tagger))),
        engine: bind.clone(),
        call: quote!(#rt::Call::new(#parts)),
    };
    let body = function.with_body(body(cached, function, key, access)?);

    let (key_type, borrows) = key.handle_type();
    let (lifetime, tagged) = (borrows.then(|| quote!(<'key>)), key.tagged(quote!(#call))?);
    let sibling = site.sibling(
        function,
        &quote!(#lifetime () -> #core::Handle<#key_type, #value>),
        &quote!(#core::Handle::<#key_type, _>::new(#bind, #tagger, |#call #(, #variables)*| #tagged)),
    );
    Ok(quote!(#body #sibling))
}

pub(super) fn with_cache(
    cached: &Cached,
    function: &Function,
    key: &Key<'_>,
    cache: &Expr,
) -> Result<TokenStream> {
    let span = Span::call_site().located_at(cache.span());
    let (rt, variables, tagger) = (runtime(span), key.variables(), key.tagger());
    let (owner, store) = (hidden_at("owner", span), hidden_at("store", span));
    let (parts, types) = (quote!((#(#variables,)*)), variables.iter().map(|_| quote!(&_)));
    let shape = quote!((#(#types,)*));
    // A batch's id is not in scope yet, so its type comes from the list.
    let witness = variables.iter().enumerate().map(|(at, variable)| match &key.batch {
        Some(Batch { arg, part }) if *part == at => {
            let ids = &arg.name;
            quote!(#rt::element_of(&#ids))
        }
        _ => quote!(::core::option::Option::Some(#variable)),
    });
    let access = Access {
        prelude: quote_spanned! {span=>
            let #owner = &#cache;
            let #store = #rt::fit::<#shape, _, _>(#owner.__store(), || ::core::option::Option::Some((#(#witness?,)*)));
        },
        hit: quote!(#store.hit(#parts, #tagger)),
        engine: quote!(#store.engine()),
        call: quote!(#store.call(#parts)),
    };
    Ok(function.with_body(body(cached, function, key, access)?))
}

fn body(
    cached: &Cached,
    function: &Function,
    key: &Key<'_>,
    Access { prelude, hit, engine, call }: Access,
) -> Result<TokenStream> {
    let at_result = Span::call_site().located_at(function.output.span());
    let (rt, bind) = (runtime(Span::call_site()), key.bind());
    let mut call = key.tagged(call)?;
    call.extend(cached.given.value("store_if").map(|condition| quote!(.store_if(#condition))));
    let output = function.inferable_output();

    if let Some(batch) = &key.batch {
        let (ids, id, load) =
            (&batch.arg.name, &key.variables()[batch.part], batch_loader(function, batch));
        return Ok(quote_spanned! {at_result=>
            #bind
            #prelude
            #rt::batch::<_, _, _, #output, _>(&#engine, &#ids, |#id| #hit, |#id| #call, #load).await
        });
    }

    let (miss, value, rt_at_result) =
        (hidden_at("miss", at_result), hidden("value"), runtime(at_result));
    let ok = quote_spanned!(at_result=> #rt::ok::<_, #output>(#value));
    let rest = if cached.strategy == "refresh" {
        refresh(function, &ok)?
    } else {
        let load = function.future(&Function::rebind(function.args.iter()), &function.body);
        let on_timeout = match cached.given.value("map_err") {
            Some(map) => quote!(Some(#map)),
            None if cached.strategy == "lock" => {
                quote_spanned!(at_result=> Some(#rt_at_result::Holds::hold))
            }
            None => quote!(None),
        };
        quote_spanned!(at_result=> #rt_at_result::load::<_, #output>(#miss, #load, ::core::option::Option::#on_timeout).await)
    };
    Ok(quote! {
        let #miss = {
            #bind
            #prelude
            if let ::core::option::Option::Some(#value) = #hit {
                return #ok;
            }
            #rt::Miss(#engine, #call)
        };
        #rest
    })
}

fn refresh(function: &Function, ok: &TokenStream) -> Result<TokenStream> {
    let (rt, closure, copies) =
        (runtime(Span::call_site()), detach::closure(function)?, detach::copies(function));
    let (miss, value, body, next) =
        (hidden("miss"), hidden("value"), hidden("body"), hidden("next"));
    let (owned, lent): (Vec<_>, Vec<_>) = function
        .args
        .iter()
        .zip(&copies)
        .map(|(arg, copy)| detach::own(arg, copy))
        .collect::<Result<_>>()?;
    let names = function.args.iter().map(|arg| &arg.name);
    Ok(quote! {
        let #body = #closure;
        #[allow(clippy::used_underscore_binding)]
        match #rt::begin(#miss).await {
            #rt::Begun::Stale(#value, #next) => {
                #(let #copies = #owned;)*
                #next.spawn_load(async move { #body(#(#lent),*).await });
                #ok
            }
            #rt::Begun::Other(#next) => #next.load(#body(#(#names),*)).await,
        }
    })
}

/// A closure from the missing ids to the body's future. It may run more than once.
fn batch_loader(function: &Function, batch: &Batch<'_>) -> TokenStream {
    let (missing, ids) = (hidden("missing"), &batch.arg.name);
    let others = function.args.iter().filter(|arg| {
        arg.name != *ids && !arg.is_self() && !matches!(ungroup_type(&arg.ty), Type::Reference(_))
    });
    let clones = others.map(|arg| {
        let (name, span) = (&arg.name, Span::call_site().located_at(arg.ty.span()));
        quote_spanned!(span=> #[allow(clippy::all, clippy::pedantic, unused_variables)] let #name = ::core::clone::Clone::clone(&#name);)
    });
    let list = match ungroup_type(&batch.arg.ty) {
        Type::Reference(reference) => {
            let list = &reference.elem;
            quote!(let #ids: &#list = &#missing;)
        }
        list => quote!(let #ids: #list = #missing;),
    };
    let rebind = Function::rebind(function.args.iter());
    let load = function.future(&quote!(#list #rebind), &function.body);
    quote!(|#missing| { #(#clones)* #load })
}
