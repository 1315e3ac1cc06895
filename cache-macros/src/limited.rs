//! `#[limited]`.

use std::time::Duration;

use cache_options::{Kind, LIMIT_LEASE, MAX_HOLD, Rule};
use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Result};

use crate::attr::{Form, Options};
use crate::cached::origin;
use crate::function::Function;
use crate::syntax::{core, hidden, runtime};

const OPTIONS: [&str; 11] = [
    "name",
    "max",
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

pub(crate) fn expand(options: Options, function: Function) -> Result<TokenStream> {
    let given = options.check(&OPTIONS.map(|option| (option, Form::Value)))?;
    let core = core(Span::call_site());
    let mut limiter = match (given.value("limiter"), given.value("max")) {
        (Some(limiter), _) => {
            if let Some(extra) = given.name("name").or(given.name("max")) {
                return Err(Error::new_spanned(
                    extra,
                    format!("the limiter has its own `{extra}`; remove this one"),
                ));
            }
            quote!((#limiter))
        }
        (None, Some(max)) => {
            let origin = origin(&function, None, false);
            let name = given.value("name").map_or(quote!(#origin.name()), |name| quote!(#name));
            quote!(#core::Backend::current().limiter(&#name, #max))
        }
        (None, None) => {
            return Err(Error::new(
                Span::call_site(),
                "say how many calls may run at a time: `#[limited(max = 3)]`",
            ));
        }
    };
    if let Some(key) = given.value("key") {
        limiter.extend(quote!(.for_key(&#key)));
    }
    if let Some(label) = given.value("label") {
        limiter.extend(quote!(.label(::std::string::ToString::to_string(&#label))));
    }
    for option in ["lease", "max_hold", "max_queue", "fallback"] {
        let value = match [LIMIT_LEASE, MAX_HOLD].iter().find(|rule| rule.name == option) {
            Some(rule) => given.duration(rule, "")?,
            None => given.value(option).map(|value| quote!(#value)),
        };
        let method = format_ident!("{option}");
        limiter.extend(value.map(|value| quote!(.#method(#value))));
    }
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
    let statements = &function.body.stmts;
    Ok(function.with_body(quote! {
        #[allow(clippy::all, clippy::pedantic, unused_parens)]
        let #limit = &#limiter;
        let #permit = match #limit.acquire(#wait).await {
            ::core::result::Result::Ok(permit) => permit,
            ::core::result::Result::Err(#error) => return #refuse,
        };
        { #(#statements)* }
    }))
}
