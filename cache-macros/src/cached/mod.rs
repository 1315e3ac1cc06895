//! `#[cached]`: the function's new body, and its sibling.

mod detach;
mod key;
mod keyed;
mod options;
mod preload;

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::VisitMut;
use syn::{Error, Ident, ItemFn, LitStr, Result, Type, parse_quote};

use self::key::{Key, generic_word};
use self::options::Cached;
use crate::attr::string;
use crate::function::Function;
use crate::part::text_of;
use crate::syntax::{RenameSelf, core, find_word, hidden, runtime, with_lifetimes};

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    if let Some(deferred) = defer(&options, &item) {
        return deferred;
    }
    try_expand(options.clone(), item.clone())
        .unwrap_or_else(|error| fallback(&error, options, item))
}

/// The first attribute to expand ends up innermost. This moves `#[cached]` after the others of
/// this crate, so that in either order a hit takes no permit and invalidates nothing.
fn defer(options: &TokenStream, item: &TokenStream) -> Option<TokenStream> {
    let mut item: ItemFn = syn::parse2(item.clone()).ok()?;
    let is_ours = |attr: &syn::Attribute| {
        attr.path()
            .segments
            .last()
            .is_some_and(|last| last.ident == "limited" || last.ident == "invalidates")
    };
    let (after, core) = (item.attrs.iter().rposition(is_ours)?, core(Span::call_site()));
    item.attrs.insert(after + 1, parse_quote!(#[#core::cached(#options)]));
    Some(item.into_token_stream())
}

fn try_expand(options: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let mut function = Function::parse("cached", item)?;
    let cached = Cached::new(syn::parse2(options)?)?;
    function.refuse_transactions(
        "what a transaction reads may never be committed, so it must not be cached",
    )?;
    function.bind_whole();
    let key = Key::new(&cached.given, &function)?;
    match cached.given.value("cache") {
        Some(cache) => keyed::with_cache(&cached, &function, &key, cache),
        None if cached.strategy == "preload" => {
            preload::expand(&function, &key, &Site::new(&cached, &function)?)
        }
        None => keyed::with_site(&cached, &function, &key, &Site::new(&cached, &function)?),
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
pub(crate) fn origin(function: &Function, name: Option<&LitStr>) -> TokenStream {
    let (rt, function) = (runtime(Span::call_site()), text_of(&function.item.sig.ident));
    let name = name.map_or(quote!(None), |name| quote!(Some(#name)));
    quote!(#rt::Origin {
        nested: { fn nested() {} ::core::any::type_name_of_val(&nested) },
        function: #function,
        name: ::core::option::Option::#name,
        place: (::core::file!(), ::core::line!(), ::core::column!()),
    })
}

/// The cache that a function has to itself.
struct Site {
    /// The type of what is cached.
    value: TokenStream,
    /// Declares the `static`.
    declare: TokenStream,
    name: Ident,
    /// An expression for the cache, once the `static` is declared.
    bind: TokenStream,
    /// Fails to compile where `Self` is generic.
    check_self: Option<TokenStream>,
}

impl Site {
    fn new(cached: &Cached, function: &Function) -> Result<Self> {
        const FIX: &str = "give it a cache of its own with `cache = EXPR`";
        if function.is_boxed() {
            return Err(Error::new_spanned(
                &function.item.sig.ident,
                format!("a trait's method cannot have a `_cache` sibling; {FIX}"),
            ));
        }
        let output = without_generic_error(function);
        if let Some(word) = generic_word(function, &output) {
            return Err(Error::new_spanned(
                word,
                format!("the result is generic, and its types must not share a cache; {FIX}"),
            ));
        }
        let generics = &function.item.sig.generics;
        let in_arguments = |name: &Ident| {
            function.args.iter().any(|arg| find_word(&arg.ty, &|word| word == name).is_some())
        };
        let in_bounds = |name: &Ident| {
            generics.type_params().any(|other| find_word(&other.bounds, &|word| word == name).is_some()) || generics.where_clause.iter().flat_map(|clause| &clause.predicates).any(|predicate| matches!(predicate, syn::WherePredicate::Type(bound) if find_word(&bound.bounds, &|word| word == name).is_some()))
        };
        let mut parameters = generics
            .type_params()
            .map(|param| &param.ident)
            .chain(generics.const_params().map(|param| &param.ident));
        if let Some(name) = parameters.find(|name| !in_arguments(name) && !in_bounds(name)) {
            return Err(Error::new_spanned(
                name,
                format!("the key cannot tell one `{name}` from another; {FIX}"),
            ));
        }

        let at_result = Span::call_site().located_at(function.output.span());
        let (core, rt, rt_at_result) =
            (core(Span::call_site()), runtime(Span::call_site()), runtime(at_result));
        let output = with_lifetimes(&output, "'static").0;
        let otherwise = quote!(#[allow(unused_imports)] use #rt::Otherwise as _;);
        let mut value = quote_spanned!(at_result=> <#output as #rt_at_result::Unwrap<{ #otherwise #rt::Probe::<#output>::IS_RESULT }>>::Value);
        if cached.given.name("batch").is_some() {
            value = quote_spanned!(at_result=> ::core::option::Option<<#value as #rt_at_result::Map>::Value>);
        }

        let (name, backend) = (format_ident!("CACHED_SITE"), hidden("backend"));
        let origin = origin(function, cached.given.value("name").map(string).transpose()?);
        let policy = cached.policy(&value, function.output.span())?;
        let codec = quote_spanned!(at_result=> <#value as #rt_at_result::Portable>::CODEC());
        let make = match (cached.strategy, cached.given.name("local")) {
            (_, Some(_)) => {
                quote_spanned!(at_result=> #origin.local(#backend, #policy, { #otherwise #rt::Probe::<#value>::is_none }))
            }
            ("preload", _) => {
                quote_spanned!(at_result=> #origin.preload(#backend, #policy, #codec))
            }
            _ => quote_spanned!(at_result=> #origin.shared(#backend, #policy, #codec)),
        };

        let mut body = RenameSelf::default();
        body.visit_block_mut(&mut function.body.clone());
        let has_self = body.saw_self_type
            || function.args.iter().any(|arg| find_word(&arg.ty, &|word| word == "Self").is_some());
        let stored = match cached.strategy {
            _ if has_self || find_word(&output, &|word| word == "Self").is_some() => {
                quote!(#rt::Erased)
            }
            "preload" => quote!(#rt::Preload<#value>),
            _ => quote!(#rt::Engine<#value>),
        };
        Ok(Self {
            declare: quote_spanned! {at_result=>
            static #name: #rt::Site<#stored> = #rt::Site::new();
            #rt_at_result::check_value::<#value>();
            },
            bind: quote!(#name.bind(|#backend| #make)),
            check_self: has_self.then(
                || quote!(#core::in_a_trait_or_a_generic_impl_cached_needs_the_option_cache!();),
            ),
            value,
            name,
        })
    }

    /// The sibling, given what follows its name and an expression for its result.
    fn sibling(
        &self,
        function: &Function,
        signature: &TokenStream,
        result: &TokenStream,
    ) -> TokenStream {
        let Self { declare, check_self, .. } = self;
        let ItemFn { vis, sig, attrs, .. } = &function.item;
        let (name, core) = (sibling_name(&function.item), core(Span::call_site()));
        let carried = attrs
            .iter()
            .filter(|attr| attr.path().is_ident("cfg") || text_of(&attr.meta) == "doc(hidden)");
        let doc = format!("The cache of `{}`.", text_of(&sig.ident));
        quote!(#core::in_a_trait_or_a_generic_impl_cached_needs_the_option_cache! {
            #[doc = #doc]
            #(#carried)*
            #[must_use]
            #[allow(dead_code, unused_variables, private_interfaces, clippy::all, clippy::pedantic)]
            #vis fn #name [#signature] {
                #check_self
                #declare
                #result
            }
        })
    }
}

/// The function's result. In a plain `Result<T, E>`, a generic `E` does not concern the cache.
fn without_generic_error(function: &Function) -> Type {
    let mut output = function.output.clone();
    if let Type::Path(path) = &mut output
        && let Some(last) = path.path.segments.last_mut().filter(|last| last.ident == "Result")
        && let syn::PathArguments::AngleBracketed(arguments) = &mut last.arguments
        && let Some(error) = arguments
            .args
            .iter_mut()
            .nth(1)
            .filter(|error| generic_word(function, &**error).is_some())
    {
        *error = parse_quote!(());
    }
    output
}
