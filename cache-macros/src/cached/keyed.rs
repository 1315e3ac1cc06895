//! The expansion for every strategy that has keys.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Block, Expr, Ident, Result, Type, parse_quote};

use super::key::{Batch, Key, generic_word};
use super::site::comparison;
use super::{Cached, Site, background, detach};
use crate::function::Function;
use crate::part::Part;
use crate::syntax::{core, find_word, hidden, hidden_at, runtime, ungroup_type, with_lifetimes};

/// Expressions that reach the cache, given the key's variables.
struct Access {
    /// Statements that come before the others.
    prelude: TokenStream,
    /// An `Option` of the value.
    hit: TokenStream,
    engine: TokenStream,
    /// It may use the variable `engine`.
    call: TokenStream,
    /// The arguments of `Engine::call`.
    arguments: TokenStream,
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
    let (engine, call, identity) = (hidden("engine"), hidden("call"), hidden("identity"));
    let (arguments, typed) =
        (key_arguments(key, true), identify_parts(key, |part| !key.is_generic(part), false));
    let access = Access {
        prelude: declare.clone(),
        hit: quote!(#name.peek(|#engine: &#rt::Engine| #engine.hit::<#value, _>(#arguments, #tagger))),
        engine: bind.clone(),
        call: quote!(#engine.call(#arguments)),
        arguments,
    };
    let body = function.with_body(body(cached, function, key, access)?);

    let (key_type, borrows) = key.handle_type("'key");
    let (lifetime, tagged) = (borrows.then(|| quote!(<'key>)), key.tagged(quote!(#call))?);
    let sibling = site.sibling(
        function,
        &quote!(#lifetime () -> #core::Handle<#key_type, #value>),
        &quote!(#core::Handle::<#key_type, _>::new(#bind, #tagger, |#call #(, #variables)*| #tagged, |#identity #(, #variables)*| { #typed })),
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
    let (identifier, comparison) = (identifier(key, false), comparison(&quote!(#store.compare())));
    let access = Access {
        prelude: quote_spanned! {span=>
            let #owner = &#cache;
            let #store = #rt::fit::<#shape, _, _>(#owner.__store(), || ::core::option::Option::Some((#(#witness?,)*)));
        },
        hit: quote!(#store.hit(#parts, #identifier, #tagger)),
        engine: quote!(#store.engine(#comparison)),
        call: quote!(#store.call(#parts, #identifier)),
        arguments: key_arguments(key, false),
    };
    Ok(function.with_body(body(cached, function, key, access)?))
}

fn body(
    cached: &Cached,
    function: &Function,
    key: &Key<'_>,
    Access { prelude, hit, engine, call, arguments }: Access,
) -> Result<TokenStream> {
    let at_result = Span::call_site().located_at(function.output.span());
    let (rt, bind) = (runtime(Span::call_site()), key.bind());
    let mut call = key.tagged(call)?;
    call.extend(cached.given.value("store_if").map(|condition| quote!(.store_if(#condition))));
    let output = function.inferable_output();

    let (engine_variable, stale_if) = (hidden("engine"), stale_if(cached, function));
    let is_refresh = cached.strategy == "refresh";
    // Only a key of the user's own making can come out as another in the background.
    let recheck = cached.given.name("key").map(|_| (bind.clone(), arguments));

    if let Some(batch) = &key.batch {
        let (ids, id, body) = (&batch.arg.name, &key.variables()[batch.part], hidden("body"));
        let (result, reload) = (hidden("result"), hidden("reload"));
        let names = function.args.iter().map(|arg| &arg.name);
        let (closure, load, spawn) = if is_refresh {
            let closure = detach::closure(function)?;
            let load = batch_loader(
                function,
                batch,
                &TokenStream::new(),
                &parse_quote!({ #body(#(#names),*).await }),
            );
            (
                quote!(let #body = #closure;),
                load,
                background::of_batch(function, (batch, id), recheck, &stale_if)?,
            )
        } else {
            let load = batch_loader(
                function,
                batch,
                &Function::rebind(function.args.iter()),
                &function.body,
            );
            (TokenStream::new(), load, quote!(let _ = #reload;))
        };
        return Ok(quote_spanned! {at_result=>
            #closure
            let (#result, #reload) = {
                #bind
                #prelude
                let #engine_variable = #engine;
                #rt::batch::<_, _, _, #output, _>(&#engine_variable, &#ids, |#id| #hit, |#id| #call, #load, #stale_if, #is_refresh).await
            };
            #spawn
            #result
        });
    }

    let (miss, value, rt_at_result) =
        (hidden_at("miss", at_result), hidden("value"), runtime(at_result));
    let ok = quote_spanned!(at_result=> #rt::ok::<_, #output>(#value));
    let rest = if is_refresh {
        background::of_call(function, &ok, recheck, &stale_if)?
    } else {
        let load = function.future(&Function::rebind(function.args.iter()), &function.body);
        let on_timeout = match cached.given.value("map_err") {
            Some(map) => quote!(Some(#map)),
            None if cached.strategy == "lock" => {
                quote_spanned!(at_result=> Some(#rt_at_result::Holds::hold))
            }
            None => quote!(None),
        };
        call.extend((cached.strategy == "lock").then(|| quote!(.may_time_out(true))));
        quote_spanned!(at_result=> #miss.load::<#output, _>(#load, #stale_if, ::core::option::Option::#on_timeout).await)
    };
    Ok(quote! {
        let #miss = {
            #bind
            #prelude
            match #hit {
                ::core::option::Option::Some(#value) => return #ok,
                #value => {
                    let #engine_variable = #engine;
                    #rt::miss(#value, &#engine_variable, #call)
                }
            }
        };
        #rest
    })
}

/// A function that says whether an expired value may stand in for an error.
fn stale_if(cached: &Cached, function: &Function) -> TokenStream {
    let (rt, error) = (runtime(Span::call_site()), hidden("error"));
    let may_borrow = generic_word(function, &function.output).is_some()
        || with_lifetimes(&function.output, "'_").1
        || find_word(&function.output, &|word| word == "Self").is_some();
    match (cached.given.value("stale_if"), cached.given.name("cache")) {
        (Some(rule), _) => quote!(|_, #error| #rt::apply(#error, #rule)),
        (None, None) => quote!(|_, _| true),
        (None, Some(_)) if may_borrow => {
            quote!(|#error, _| #error.allows_stand_in(::core::option::Option::None))
        }
        (None, Some(_)) => quote!(#rt::by_policy),
    }
}

/// A closure from the missing ids to the body's future. It may run more than once.
fn batch_loader(
    function: &Function,
    batch: &Batch<'_>,
    rebind: &TokenStream,
    body: &Block,
) -> TokenStream {
    let (missing, ids) = (hidden("missing"), &batch.arg.name);
    let others = function.args.iter().filter(|arg| {
        arg.name != *ids && !arg.is_self() && !matches!(ungroup_type(&arg.ty), Type::Reference(_))
    });
    let clones = others.map(|arg| {
        let (name, span) = (&arg.name, Span::call_site().located_at(arg.ty.span()));
        quote_spanned!(span=> #[allow(clippy::all, clippy::pedantic, unused_variables)] let #name = ::core::clone::Clone::clone(&#name);)
    });
    let list = batch.bind_ids(&missing);
    let load = function.future(&quote!(#list #rebind), body);
    quote!(|#missing| { #(#clones)* #load })
}

/// Each part for which `is_included` holds, as it is written to an identity.
fn identify_parts(
    key: &Key<'_>,
    is_included: impl Fn(&Part) -> bool,
    with_type: bool,
) -> TokenStream {
    let identity = hidden("identity");
    let statements =
        key.parts.iter().zip(checked_parts(key)).filter(|(part, _)| is_included(part)).map(
            |(part, checked)| {
                let span = Span::call_site().located_at(part.span);
                let core = core(span);
                match with_type {
                    true => quote_spanned!(span=> #identity.add_generic(#checked);),
                    false => quote_spanned!(span=> #core::KeyPart::identify(#checked, #identity);),
                }
            },
        );
    statements.collect()
}

/// The parts. One that is not `Serialize` gives one error, and then stands in as one that is.
fn checked_parts(key: &Key<'_>) -> Vec<TokenStream> {
    let check = |(mut variable, part): (Ident, &Part)| {
        let span = Span::call_site().located_at(part.span);
        let rt = runtime(span);
        variable.set_span(variable.span().located_at(span));
        quote_spanned!(span=> {
            #[allow(unused_imports)]
            use #rt::{DoesNotSerialize as _, Serializes as _};
            #rt::check_part(#variable);
            (&#rt::Maybe(#variable)).part()
        })
    };
    key.variables().into_iter().zip(&key.parts).map(check).collect()
}

/// A closure that writes the key's identity. In a function's own cache, the type of a generic part counts too.
fn identifier(key: &Key<'_>, is_own_cache: bool) -> TokenStream {
    let (rt, identity) = (runtime(Span::call_site()), hidden("identity"));
    let has_type = |part: &Part| is_own_cache && key.is_generic(part);
    let (typed, generic) =
        (identify_parts(key, |part| !has_type(part), false), identify_parts(key, has_type, true));
    quote!(&#rt::identifier(|#identity| { let _ = &#identity; #typed #generic }))
}

/// The key and its identifier, as the engine takes them.
fn key_arguments(key: &Key<'_>, is_own_cache: bool) -> TokenStream {
    let (rt, parts, identifier) =
        (runtime(Span::call_site()), checked_parts(key), identifier(key, is_own_cache));
    quote!(&#rt::Parts((#(#parts,)*)), #identifier)
}
