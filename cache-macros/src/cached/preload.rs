//! The expansion for `strategy = "preload"`.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{Error, GenericParam, Result, Type, parse_quote};

use super::key::{Key, generic_word};
use super::{Site, detach};
use crate::function::Function;
use crate::part::{MAX_PARTS, too_many};
use crate::syntax::{core, hidden, runtime, ungroup_type, with_lifetimes};

pub(super) fn expand(function: &Function, key: &Key<'_>, site: &Site) -> Result<TokenStream> {
    if let Some(part) = key.parts.first() {
        return Err(Error::new(
            part.span,
            "`preload` keeps one value, so it has no key; add this argument to `skip(..)`",
        ));
    }
    if let Some(extra) = function.args.get(MAX_PARTS) {
        return Err(too_many(extra.name.span()));
    }
    let (rt, closure) = (runtime(Span::call_site()), detach::closure(function)?);
    let Site { value: ty, declare, name, bind, .. } = site;
    let (preload, value, body, rebuild) =
        (hidden("preload"), hidden("value"), hidden("body"), hidden("rebuild"));
    let names: Vec<_> = function.args.iter().map(|arg| &arg.name).collect();
    let in_background = rebuild_in_background(function);
    let expansion = function.with_body(quote! {
        let #preload = {
            #declare
            if let ::core::option::Option::Some(#value) = #name.peek(#rt::Preload::<#ty>::hit) {
                return #rt::ok(#value);
            }
            #bind
        };
        let #body = #closure;
        #[allow(clippy::used_underscore_binding)]
        let ::core::option::Option::Some((#value, #rebuild)) = #preload.held() else {
            return #preload.load(#body(#(#names),*)).await;
        };
        #[allow(clippy::used_underscore_binding)]
        if #rebuild {
            #in_background
            ::std::boxed::Box::pin(#preload.rebuild(#body(#(#names),*))).await;
        }
        #rt::ok(#value)
    });
    let sibling = sibling(function, site);
    Ok(quote!(#expansion #sibling))
}

/// Spawns the rebuild and returns, if every argument turns out to be one that can be copied.
fn rebuild_in_background(function: &Function) -> Option<TokenStream> {
    let (rt, copies) = (runtime(Span::call_site()), detach::copies(function));
    let (preload, value, body) = (hidden("preload"), hidden("value"), hidden("body"));
    let (mut owned, mut lent) = (Vec::new(), Vec::new());
    for (arg, copy) in function.args.iter().zip(&copies) {
        let name = &arg.name;
        let (inner, borrowed, pass) = match ungroup_type(&arg.ty) {
            Type::Reference(reference) if reference.mutability.is_some() => return None,
            Type::Reference(reference) => (&*reference.elem, quote!(#name), quote!(#copy.lend())),
            ty => (ty, quote!(&#name), quote!(#copy.copy())),
        };
        if with_lifetimes(inner, "'_").1 || generic_word(function, inner).is_some() {
            return None;
        }
        owned.push(quote!((&#rt::Maybe(#borrowed)).own()));
        lent.push(pass);
    }
    Some(quote! {
        #[allow(irrefutable_let_patterns, unused_imports, clippy::all, clippy::pedantic)]
        {
            use #rt::{NotOwnable as _, Ownable as _};
            if let (#(::core::option::Option::Some(#copies),)*) = (#(#owned,)*) {
                #preload.spawn_rebuild(async move { #body(#(#lent),*).await });
                return #rt::ok(#value);
            }
        }
    })
}

/// It holds a second copy of the body: a macro cannot tell whether to call `f` or `Self::f`.
fn sibling(function: &Function, site: &Site) -> TokenStream {
    let (core, Site { value, bind, .. }) = (core(Span::call_site()), site);
    let types = function.args.iter().map(|arg| with_lifetimes(&arg.ty, "'args").0);
    let (types, patterns) = (quote!((#(#types,)*)), function.args.iter().map(|arg| &arg.pattern));
    let generics = &function.item.sig.generics;
    let parameters = generics.params.iter().cloned().filter_map(|mut parameter| {
        match &mut parameter {
            GenericParam::Lifetime(_) => return None,
            GenericParam::Type(ty) => ty.bounds.extend::<[syn::TypeParamBound; 3]>([
                parse_quote!(Send),
                parse_quote!(Sync),
                parse_quote!('args),
            ]),
            GenericParam::Const(_) => {}
        }
        Some(parameter)
    });
    let (output, clause) = (&function.output, &generics.where_clause);
    let load = function.future(&TokenStream::new(), &detach::body(function));
    site.sibling(
        function,
        &quote!(<'args #(, #parameters)*>() -> #core::PreloadHandle<'args, #types, #output, #value> #clause),
        &quote!(#core::PreloadHandle::new(#bind, |(#(#patterns,)*): #types| ::std::boxed::Box::pin(#load))),
    )
}
