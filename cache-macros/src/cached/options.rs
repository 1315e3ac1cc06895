//! The options of `#[cached]`: which exist, which go together, and the policy that they make.

use std::time::Duration;

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Result};

use crate::attr::{Form, Given, Options, string, unknown};
use crate::syntax::{core, runtime};

const STRATEGIES: [&str; 6] = ["ttl", "refresh", "quota", "lock", "negative", "preload"];
const ANY: &[&str] = &STRATEGIES;
const KEYED: &[&str] = &["ttl", "refresh", "quota", "lock", "negative"];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Shapes the call, and so goes with `cache = ..`.
    Call(Form),
    /// Shapes the cache, but is not a method of `Policy`.
    Cache(Form),
    Duration {
        may_be_zero: bool,
    },
    Number,
    Closure,
}

const POSITIVE: Kind = Kind::Duration { may_be_zero: false };
const DURATION: Kind = Kind::Duration { may_be_zero: true };

const OPTIONS: &[(&str, Kind, &[&str])] = &[
    ("strategy", Kind::Call(Form::Value), ANY),
    ("skip", Kind::Call(Form::List), ANY),
    ("key", Kind::Call(Form::Value), KEYED),
    ("tags", Kind::Call(Form::Value), KEYED),
    ("store_if", Kind::Call(Form::Value), KEYED),
    ("cache", Kind::Call(Form::Value), KEYED),
    ("batch", Kind::Call(Form::Value), &["ttl", "quota", "negative"]),
    ("map_err", Kind::Call(Form::Value), &["lock"]),
    ("name", Kind::Cache(Form::Value), ANY),
    ("local", Kind::Cache(Form::Flag), KEYED),
    ("ttl", POSITIVE, KEYED),
    ("refresh_after", POSITIVE, &["refresh"]),
    ("amount", Kind::Closure, &["quota"]),
    ("live_below", Kind::Number, &["quota"]),
    ("per_second", Kind::Number, &["quota"]),
    ("min_ttl", DURATION, &["quota"]),
    ("empty", Kind::Closure, KEYED),
    ("empty_ttl", DURATION, &["ttl", "refresh", "quota", "lock"]),
    ("lifetime", Kind::Closure, KEYED),
    ("jitter", Kind::Number, KEYED),
    ("stale_if_error", DURATION, KEYED),
    ("hold_off", DURATION, KEYED),
    ("wait", DURATION, KEYED),
    ("lease", POSITIVE, KEYED),
    ("max_load", POSITIVE, KEYED),
    ("capacity", Kind::Number, KEYED),
    ("weigher", Kind::Closure, KEYED),
    ("local_ttl", DURATION, ANY),
    ("version", Kind::Number, ANY),
];

pub(super) struct Cached {
    pub(super) given: Given,
    pub(super) strategy: &'static str,
}

impl Cached {
    pub(super) fn new(options: Options) -> Result<Self> {
        let form =
            |kind| if let Kind::Call(form) | Kind::Cache(form) = kind { form } else { Form::Value };
        let given = options.check(
            &OPTIONS.iter().map(|(name, kind, _)| (*name, form(*kind))).collect::<Vec<_>>(),
        )?;
        let strategy = match given.value("strategy").map(string).transpose()? {
            None => "ttl",
            Some(name) => STRATEGIES
                .into_iter()
                .find(|known| name.value() == *known)
                .ok_or_else(|| unknown("strategy", &name.value(), name, STRATEGIES.into_iter()))?,
        };
        let own_cache = given.name("cache").is_some();
        for (name, (_, kind, strategies)) in given
            .names()
            .filter_map(|name| Some((name, OPTIONS.iter().find(|option| name == option.0)?)))
        {
            if own_cache && !matches!(kind, Kind::Call(_)) {
                return Err(Error::new_spanned(
                    name,
                    format!(
                        "with `cache = ..`, `{name}` belongs where that cache is made; remove it here"
                    ),
                ));
            }
            if !strategies.contains(&strategy) {
                let fix = match strategies {
                    [only] => format!("remove it, or use `strategy = \"{only}\"`"),
                    _ => "remove it".to_owned(),
                };
                return Err(Error::new_spanned(
                    name,
                    format!("`{name}` means nothing for the `{strategy}` strategy; {fix}"),
                ));
            }
        }
        let cached = Self { given, strategy };
        cached.check_durations()?;
        Ok(cached)
    }

    /// What can be known now. `Policy::validate` sees the rest when the function is first called.
    fn check_durations(&self) -> Result<()> {
        let known = |option, default_minutes: u64| match self.given.value(option) {
            Some(_) => self.given.literal_duration(option),
            None => Ok(Some(Duration::from_secs(60 * default_minutes))),
        };
        let (option, default_minutes, rule) = match self.strategy {
            "refresh" => (
                "refresh_after",
                5,
                "`refresh_after` (5m by default) must be less than `ttl` (20m by default)",
            ),
            "quota" => ("min_ttl", 0, "`min_ttl` cannot be more than `ttl` (20m by default)"),
            _ => return Ok(()),
        };
        match known(option, default_minutes)?.zip(known("ttl", 20)?) {
            Some((shorter, ttl))
                if shorter > ttl || (shorter == ttl && self.strategy == "refresh") =>
            {
                Err(Error::new_spanned(self.given.value(option).or(self.given.value("ttl")), rule))
            }
            _ => Ok(()),
        }
    }

    /// An expression for the policy of a cache of `value`s. `result` is where the user named them.
    pub(super) fn policy(&self, value: &TokenStream, result: Span) -> Result<TokenStream> {
        let (core, rt) = (core(Span::call_site()), runtime(Span::call_site()));
        let name = if self.strategy == "preload" { "ttl" } else { self.strategy };
        let strategy = format_ident!("{}{}", name[..1].to_uppercase(), name[1..]);
        let mut policy = quote!(#core::Policy::<#value>::new(#core::Strategy::#strategy));
        let is_batch = self.given.name("batch").is_some();
        let (at_result, core_at_result) = (
            Span::call_site().located_at(result),
            crate::syntax::core(Span::call_site().located_at(result)),
        );
        match self.strategy {
            "quota" if self.given.name("amount").is_none() => policy.extend(
                quote_spanned!(at_result=> .amount(|value| <#value as #core_at_result::Amount>::amount(value))),
            ),
            "negative" if self.given.name("empty").is_none() => policy.extend(
                quote_spanned!(at_result=> .empty(|value| <#value as #core_at_result::Empty>::is_empty(value))),
            ),
            _ => {}
        }
        for (option, kind, _) in OPTIONS {
            let (Some(method), Some(given)) = (self.given.name(option), self.given.value(option))
            else {
                continue;
            };
            let argument = match kind {
                Kind::Call(_) | Kind::Cache(_) => continue,
                Kind::Duration { may_be_zero } => self
                    .given
                    .duration(
                        option,
                        *may_be_zero && (*option != "wait" || self.strategy == "lock"),
                    )?
                    .unwrap_or_default(),
                // A batch's cache holds an `Option`, but the user's rules are about the values.
                Kind::Closure if is_batch => {
                    let inner = quote!(<#value as #rt::Present>::Value);
                    match *option {
                        "empty" => quote!(#rt::lift::<#inner, _>(true, #given)),
                        "weigher" => quote!(#rt::lift::<#inner, _>(1, #given)),
                        "amount" => quote!(#rt::lift_some::<#inner, _>(#given)),
                        _ => quote!(#rt::lift_lifetime::<#inner, _>(#given)),
                    }
                }
                Kind::Closure | Kind::Number => quote!(#given),
            };
            policy.extend(
                quote_spanned!(Span::call_site().located_at(given.span())=> .#method(#argument)),
            );
        }
        Ok(policy)
    }
}
