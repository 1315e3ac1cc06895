//! The options of an attribute: `name = value`, `name(a, b)` or a bare expression.

use std::time::Duration;

use cache_options::Rule;
use proc_macro2::TokenStream;
use quote::{ToTokens, quote_spanned};
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{Error, Expr, ExprLit, Ident, Lit, LitStr, Result, Token};

use crate::syntax::{ident_of, runtime, ungroup};

pub(crate) enum Item {
    Named(Ident, Expr),
    Bare(Expr),
}

pub(crate) struct Options(pub(crate) Vec<Item>);

impl Parse for Item {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        if !(input.peek(Ident) && input.peek2(Token![=])) {
            return input.parse().map(Self::Bare);
        }
        let name = input.parse()?;
        input.parse::<Token![=]>()?;
        Ok(Self::Named(name, input.parse()?))
    }
}

impl Parse for Options {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        Ok(Self(Punctuated::<Item, Token![,]>::parse_terminated(input)?.into_iter().collect()))
    }
}

/// How an option is written.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Value,
    Flag,
    List,
}

/// Options that are all known, in their right form, and given once.
pub(crate) struct Given(Vec<(Ident, Vec<Expr>)>);

impl Options {
    pub(crate) fn check(self, known: &[(&str, Form)]) -> Result<Given> {
        let mut given: Vec<(Ident, Vec<Expr>)> = Vec::new();
        for item in self.0 {
            let (name, form, values) = match item {
                Item::Named(name, value) => (name, Form::Value, vec![value]),
                Item::Bare(Expr::Call(ref call)) if let Some(name) = ident_of(&call.func) => {
                    (name.clone(), Form::List, call.args.iter().cloned().collect())
                }
                Item::Bare(expr) => match ident_of(&expr) {
                    Some(name) => (name.clone(), Form::Flag, Vec::new()),
                    None => {
                        return Err(Error::new_spanned(
                            expr,
                            "expected an option, such as `name = value`",
                        ));
                    }
                },
            };
            let Some((_, expected)) = known.iter().find(|(option, _)| name == option) else {
                return Err(unknown(
                    "option",
                    &name.to_string(),
                    &name,
                    known.iter().map(|(option, _)| *option),
                ));
            };
            if form != *expected {
                let usage = match expected {
                    Form::Value => format!("`{name}` needs a value: `{name} = ..`"),
                    Form::Flag => format!("`{name}` takes no value; write just `{name}`"),
                    Form::List => format!("`{name}` takes a list: `{name}(a, b)`"),
                };
                return Err(Error::new_spanned(name, usage));
            }
            if given.iter().any(|(earlier, _)| *earlier == name) {
                return Err(Error::new_spanned(
                    &name,
                    format!("`{name}` is given twice; remove one"),
                ));
            }
            given.push((name, values));
        }
        Ok(Given(given))
    }
}

impl Given {
    pub(crate) fn names(&self) -> impl Iterator<Item = &Ident> {
        self.0.iter().map(|(name, _)| name)
    }

    pub(crate) fn name(&self, option: &str) -> Option<&Ident> {
        self.names().find(|name| *name == option)
    }

    pub(crate) fn list(&self, option: &str) -> &[Expr] {
        self.0.iter().find(|(name, _)| name == option).map_or(&[], |(_, values)| values)
    }

    pub(crate) fn value(&self, option: &str) -> Option<&Expr> {
        self.list(option).first().map(ungroup)
    }

    /// The option's duration, if it is a literal.
    pub(crate) fn literal_duration(&self, option: &str) -> Result<Option<Duration>> {
        self.value(option).map_or(Ok(None), literal_duration)
    }

    /// The option as an expression of type `Duration`. A literal is checked now.
    pub(crate) fn duration(&self, rule: &Rule, strategy: &str) -> Result<Option<TokenStream>> {
        let Some(value) = self.value(rule.name) else { return Ok(None) };
        let Some(duration) = literal_duration(value)? else {
            return Ok(Some(value.to_token_stream()));
        };
        rule.check_duration(duration, strategy)
            .map_err(|problem| Error::new_spanned(value, format!("`{}` {problem}", rule.name)))?;
        let (runtime, nanos) = (runtime(value.span()), duration.as_nanos() as u64);
        Ok(Some(quote_spanned!(proc_macro2::Span::call_site()=> #runtime::nanos(#nanos))))
    }
}

fn literal_duration(value: &Expr) -> Result<Option<Duration>> {
    const HELP: &str =
        "write a duration such as \"250ms\", \"30s\" or \"1h 30m\", or a `Duration` expression";
    let Expr::Lit(ExprLit { lit, .. }) = value else { return Ok(None) };
    let Lit::Str(text) = lit else { return Err(Error::new_spanned(value, HELP)) };
    if text.value().contains('M') {
        return Err(Error::new_spanned(value, "`M` would be months; for minutes, write `m`"));
    }
    match humantime::parse_duration(&text.value()) {
        Ok(duration) if duration <= cache_options::LONGEST => Ok(Some(duration)),
        Ok(_) => Err(Error::new_spanned(value, "the longest duration is 10 years of 365 days")),
        Err(_) => Err(Error::new_spanned(value, format!("this is not a duration; {HELP}"))),
    }
}

pub(crate) fn string(value: &Expr) -> Result<&LitStr> {
    match ungroup(value) {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Ok(text),
        _ => Err(Error::new_spanned(value, "expected a string in quotes")),
    }
}

/// An error that suggests the nearest of `known`, or lists them if none is near.
pub(crate) fn unknown<S: AsRef<str>>(
    kind: &str,
    word: &str,
    at: impl ToTokens,
    known: impl Iterator<Item = S>,
) -> Error {
    let known: Vec<String> = known.map(|name| name.as_ref().to_owned()).collect();
    let likeness = |name: &String| strsim::jaro_winkler(&word.to_lowercase(), name);
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let help = match nearest {
        Some(name) if likeness(name) > 0.75 => format!("did you mean `{name}`?"),
        Some(_) => format!("expected one of `{}`", known.join("`, `")),
        None => "there are none".to_owned(),
    };
    Error::new_spanned(at, format!("unknown {kind} `{word}`; {help}"))
}
