//! The options of `#[cached]`: which exist, which go together, and the policy that they make.

use cache_options::{ALL, CACHE, DEFAULT_REFRESH_AFTER, KEYED, Kind, Rule};
use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Result};

use crate::attr::{Form, Given, Options, string, unknown};
use crate::syntax::{core, runtime};

/// An option that is the macro's own, and not in the table that it shares with `Policy`.
type Own = (&'static str, Form, &'static [&'static str]);

/// These shape the call, and so go with `cache = ..`.
const OF_THE_CALL: &[Own] = &[
    ("strategy", Form::Value, ALL),
    ("skip", Form::List, ALL),
    ("autocommit", Form::Flag, ALL),
    ("key", Form::Value, KEYED),
    ("tags", Form::Value, KEYED),
    ("store_if", Form::Value, KEYED),
    ("stale_if", Form::Value, KEYED),
    ("cache", Form::Value, KEYED),
    ("batch", Form::Value, &["ttl", "refresh", "quota", "negative"]),
    ("map_err", Form::Value, &["lock"]),
];

const OF_THE_CACHE: &[Own] =
    &[("name", Form::Value, ALL), ("local", Form::Flag, KEYED), ("independent", Form::Flag, KEYED)];

fn all() -> impl Iterator<Item = Own> {
    let shared = CACHE.iter().map(|rule| (rule.name, Form::Value, rule.strategies));
    OF_THE_CALL.iter().chain(OF_THE_CACHE).copied().chain(shared)
}

pub(super) struct Cached {
    pub(super) given: Given,
    pub(super) strategy: &'static str,
}

impl Cached {
    pub(super) fn new(options: Options) -> Result<Self> {
        let given =
            options.check(&all().map(|(name, form, _)| (name, form)).collect::<Vec<_>>())?;
        let strategy = match given.value("strategy").map(string).transpose()? {
            None => "ttl",
            Some(name) => ALL
                .iter()
                .copied()
                .find(|known| name.value() == *known)
                .ok_or_else(|| unknown("strategy", &name.value(), name, ALL.iter()))?,
        };
        let own_cache = given.name("cache").is_some();
        for (name, (option, _, strategies)) in
            given.names().filter_map(|name| Some((name, all().find(|option| name == option.0)?)))
        {
            if own_cache && OF_THE_CALL.iter().all(|own| own.0 != option) {
                return Err(Error::new_spanned(
                    name,
                    format!(
                        "with `cache = ..`, `{name}` belongs where that cache is made; remove it here"
                    ),
                ));
            }
            let rule = Rule { name: option, kind: Kind::Closure, strategies };
            rule.check_strategy(strategy)
                .map_err(|problem| Error::new_spanned(name, format!("`{name}` {problem}")))?;
        }
        let cached = Self { given, strategy };
        cached.check_durations()?;
        Ok(cached)
    }

    /// What can be known now. `Policy::validate` sees the rest when the function is first called.
    fn check_durations(&self) -> Result<()> {
        let known = |option, default| match self.given.value(option) {
            Some(_) => self.given.literal_duration(option),
            None => Ok(default),
        };
        let ttl = known(
            "ttl",
            (self.strategy != "preload").then(|| cache_options::default_ttl(self.strategy)),
        )?;
        for rule in CACHE.iter().filter(|rule| matches!(rule.kind, Kind::Duration(_))) {
            let default = ((rule.name, self.strategy) == ("refresh_after", "refresh"))
                .then_some(DEFAULT_REFRESH_AFTER);
            if let Some((value, ttl)) = known(rule.name, default)?.zip(ttl) {
                let at = self.given.value(rule.name).or(self.given.value("ttl"));
                rule.check_against_ttl(value, ttl).map_err(|problem| {
                    Error::new_spanned(at, format!("`{}` {problem}", rule.name))
                })?;
            }
        }
        Ok(())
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
        policy.extend(self.given.name("independent").map(|method| quote!(.#method())));
        if self.given.name("local").is_some() && self.given.name("verify").is_some() {
            policy.extend(quote_spanned!(at_result=> .check_equality()));
        }
        for rule @ Rule { name: option, kind, .. } in CACHE {
            let (Some(method), Some(given)) = (self.given.name(option), self.given.value(option))
            else {
                continue;
            };
            let argument = match kind {
                Kind::Duration(_) => self.given.duration(rule, self.strategy)?.unwrap_or_default(),
                // The tags may borrow from the value, which a closure that is passed on cannot say.
                Kind::Closure if *option == "tags_from" && is_batch => {
                    quote!(|value| value.as_ref().map(|value| #rt::owned_tags(#rt::apply(value, #given))).unwrap_or_default())
                }
                Kind::Closure if *option == "tags_from" => {
                    quote!(|value| #rt::owned_tags(#rt::apply(value, #given)))
                }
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
                Kind::Closure | Kind::Number | Kind::Count(_) => quote!(#given),
            };
            policy.extend(
                quote_spanned!(Span::call_site().located_at(given.span())=> .#method(#argument)),
            );
        }
        Ok(policy)
    }
}
