//! `#[limited]`.

use std::time::Duration;

use cache_options::{Kind, LIMIT_LEASE, MAX_HOLD, Rule};
use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Expr, Result};

use crate::attr::{Form, Given, Options, string};
use crate::cached::origin;
use crate::function::Function;
use crate::syntax::{core, hidden, runtime};

const OPTIONS: [&str; 12] = [
    "name",
    "max",
    "rate",
    "limiter",
    "wait",
    "key",
    "label",
    "lease",
    "max_hold",
    "max_queue",
    "fallback",
    "map_err",
];

/// The options that mean nothing for a rate.
const OF_PERMITS: [&str; 4] = ["label", "lease", "max_hold", "max_queue"];

/// Expressions for the concurrency limit and for the rate, as far as they are asked for.
fn limits(given: &Given, function: &Function) -> Result<[Option<TokenStream>; 2]> {
    if let Some(limiter) = given.value("limiter") {
        return match ["name", "max", "rate"].iter().find_map(|option| given.name(option)) {
            Some(extra) => Err(Error::new_spanned(
                extra,
                format!("the limiter has its own `{extra}`; remove this one"),
            )),
            None => Ok([Some(quote!((#limiter))), None]),
        };
    }
    let (core, origin) = (core(Span::call_site()), origin(function, None, false));
    let name = given.value("name").map_or(quote!(#origin.name()), |name| quote!(#name));
    let permits =
        given.value("max").map(|max| quote!(#core::Backend::current().limiter(&#name, #max)));
    let rate = given.value("rate").map(rate).transpose()?;
    let rate = rate.map(|rate| quote!(#core::Backend::current().rate_limiter(&#name, #rate)));
    match (&permits, &rate, OF_PERMITS.iter().find_map(|option| given.name(option))) {
        (None, None, _) => Err(Error::new(
            Span::call_site(),
            "say how many calls may run at a time, or how often: `#[limited(max = 3)]`, or `#[limited(rate = \"50/s\")]`",
        )),
        (None, _, Some(option)) => Err(Error::new_spanned(
            option,
            format!("`{option}` means nothing for a rate; add `max`, or remove it"),
        )),
        _ => Ok([permits, rate]),
    }
}

/// A limit and a period, as arguments.
fn rate(value: &Expr) -> Result<TokenStream> {
    let (limit, period) = cache_options::parse_rate(&string(value)?.value(), |period| {
        humantime::parse_duration(period).ok()
    })
    .map_err(|problem| Error::new_spanned(value, format!("`rate` {problem}")))?;
    let (rt, nanos) = (runtime(Span::call_site()), period.as_nanos() as u64);
    Ok(quote!(#limit, #rt::nanos(#nanos)))
}

/// The calls of the methods that set these options.
fn setters(given: &Given, options: &[&str]) -> Result<TokenStream> {
    let mut calls = TokenStream::new();
    for option in options {
        let Some(value) = given.value(option) else { continue };
        let method = format_ident!("{option}");
        calls.extend(match [LIMIT_LEASE, MAX_HOLD].iter().find(|rule| rule.name == *option) {
            Some(rule) => given.duration(rule, "")?.map(|value| quote!(.#method(#value))),
            None if *option == "key" => Some(quote!(.for_key(&#value))),
            None if *option == "label" => {
                Some(quote!(.label(::std::string::ToString::to_string(&#value))))
            }
            None => Some(quote!(.#method(#value))),
        });
    }
    Ok(calls)
}

pub(crate) fn expand(options: Options, function: Function) -> Result<TokenStream> {
    let given = options.check(&OPTIONS.map(|option| (option, Form::Value)))?;
    let [permits, rate] = limits(&given, &function)?;
    let (of_both, of_permits) =
        (setters(&given, &["key", "fallback"])?, setters(&given, &OF_PERMITS)?);
    let has_both = permits.is_some() && rate.is_some();
    let limiter = match has_both {
        true => quote!((#permits #of_both #of_permits, #rate #of_both)),
        false => quote!(#permits #rate #of_both #of_permits),
    };
    let wait = given.duration(
        &Rule { name: "wait", kind: Kind::Duration(Duration::ZERO), strategies: &[] },
        "",
    )?;
    if let (Some(queue), None) = (given.name("max_queue"), &wait) {
        return Err(Error::new_spanned(
            queue,
            "nobody queues without `wait`; add `wait = \"1s\"`, or remove this",
        ));
    }
    let wait = wait.unwrap_or(quote!(::core::time::Duration::ZERO));
    let (span, output) =
        (Span::call_site().located_at(function.output.span()), function.inferable_output());
    let rt = runtime(span);
    let map =
        given.value("map_err").map_or(quote_spanned!(span=> #rt::Holds::hold), |map| quote!(#map));
    let (limit, permit, error) = (hidden("limit"), hidden("_permit"), hidden("error"));
    let refuse = quote_spanned!(span=> #rt::refuse::<#output>(#error, #map));
    let acquire = match has_both {
        true => quote!(#limit.0.acquire_at(&#limit.1, #wait)),
        false => quote!(#limit.acquire(#wait)),
    };
    let statements = &function.body.stmts;
    Ok(function.with_body(quote! {
        #[allow(clippy::all, clippy::pedantic, unused_parens)]
        let #limit = &#limiter;
        let #permit = match #acquire.await {
            ::core::result::Result::Ok(permit) => permit,
            ::core::result::Result::Err(#error) => return #refuse,
        };
        { #(#statements)* }
    }))
}
