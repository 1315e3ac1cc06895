//! The cache that a function has to itself: its `static`, its making, and the sibling that returns it.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::VisitMut;
use syn::{Error, Ident, ItemFn, Result, Type, parse_quote};

use super::key::{Key, generic_word};
use super::{Cached, origin, sibling_name};
use crate::attr::string;
use crate::function::Function;
use crate::part::text_of;
use crate::syntax::{RenameSelf, core, find_word, hidden, runtime, with_lifetimes};

pub(super) struct Site {
    /// The type of what is cached.
    pub(super) value: TokenStream,
    /// Declares the `static`.
    pub(super) declare: TokenStream,
    pub(super) name: Ident,
    /// An expression for the cache, once the `static` is declared.
    pub(super) bind: TokenStream,
    /// Fails to compile where `Self` is generic.
    check_self: Option<TokenStream>,
}

/// The best comparison of values, given an expression of type `Compare`.
pub(super) fn comparison(compare: &TokenStream) -> TokenStream {
    let rt = runtime(Span::call_site());
    quote!({
        #[allow(unused_imports)]
        use #rt::{ComparesByDebug as _, ComparesByEq as _, DoesNotCompare as _};
        (&&&#compare).comparison()
    })
}

impl Site {
    pub(super) fn new(cached: &Cached, function: &Function, key: &Key<'_>) -> Result<Self> {
        let output = cacheable_output(function)?;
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
        let given_name = cached.given.value("name").map(string).transpose()?;
        // A method's own name has its type's in it, and so cannot clash.
        let may_clash = given_name.is_some()
            || find_word(&function.item.sig, &|word| word == "self" || word == "Self").is_none();
        let origin = origin(function, given_name, may_clash);
        let policy = cached.policy(&value, function.output.span())?;
        let codec = quote_spanned!(at_result=> <#value as #rt_at_result::Portable>::FUNCTIONS());
        let comparison = comparison(&quote!(#rt::Compare::<#value>::NEW));
        let key_type = key.handle_type("'_").0;
        let key_type = quote!(::core::any::type_name::<#key_type>());
        let make = match (cached.strategy, cached.given.name("local")) {
            (_, Some(_)) => {
                quote_spanned!(at_result=> #origin.local(#backend, #policy, #key_type, { #otherwise #rt::Probe::<#value>::is_none }))
            }
            ("preload", _) => {
                quote_spanned!(at_result=> #origin.preload(#backend, #policy, #codec, #comparison))
            }
            _ => {
                quote_spanned!(at_result=> #origin.shared(#backend, #policy, #key_type, #codec, #comparison))
            }
        };

        let mut body = RenameSelf::default();
        body.visit_block_mut(&mut function.body.clone());
        let has_self = body.saw_self_type
            || function.args.iter().any(|arg| find_word(&arg.ty, &|word| word == "Self").is_some());
        let stored = match cached.strategy {
            "preload" if has_self || find_word(&output, &|word| word == "Self").is_some() => {
                quote!(#rt::AnyCache)
            }
            "preload" => quote!(#rt::Preload<#value>),
            _ => quote!(#rt::Engine),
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
    pub(super) fn sibling(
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

/// The function's result, unless it has no sibling or its type parameters could share one cache unseen.
fn cacheable_output(function: &Function) -> Result<Type> {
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

    Ok(output)
}
