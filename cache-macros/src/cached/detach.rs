//! Runs a function's body apart from its caller, as a background load must.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::VisitMut;
use syn::{Block, Error, Ident, Result, Type};

use crate::function::{Arg, Function};
use crate::syntax::{
    RenameSelf, arguments_of, find_word, hidden, runtime, ungroup_type, with_lifetimes,
};

/// The body, with `self` under the name that the receiver's pattern has.
pub(super) fn body(function: &Function) -> Block {
    let mut body = function.body.clone();
    RenameSelf::default().visit_block_mut(&mut body);
    body
}

/// An async closure that takes the arguments and captures nothing, so that it can be called with
/// the caller's arguments or with copies.
pub(super) fn closure(function: &Function) -> Result<TokenStream> {
    if let Some(word) =
        function.args.iter().find_map(|arg| find_word(&arg.ty, &|word| word == "impl"))
    {
        return Err(Error::new_spanned(
            word,
            "this strategy needs to name the argument's type; use a type parameter instead of `impl`",
        ));
    }
    let parameters = function.args.iter().map(|Arg { pattern, ty, .. }| {
        let ty = with_lifetimes(ty, "'_").0;
        quote!(#pattern: #ty)
    });
    let (output, body) = (&function.output, body(function));
    Ok(quote!(async |#(#parameters),*| -> #output #body))
}

pub(super) fn copies(function: &Function) -> Vec<Ident> {
    (0..function.args.len()).map(|at| hidden(&format!("copy{at}"))).collect()
}

/// For each argument, an expression that owns it and one that passes it on from `copy`.
pub(super) fn own(arg: &Arg, copy: &Ident) -> Result<(TokenStream, TokenStream)> {
    let span = Span::call_site().located_at(arg.ty.span());
    let (rt, mut name) = (runtime(span), arg.name.clone());
    name.set_span(name.span().located_at(span));
    Ok(match (ungroup_type(&arg.ty), arguments_of(&arg.ty, "Option").as_deref()) {
        (Type::Reference(reference), _) if reference.mutability.is_some() => {
            return Err(Error::new_spanned(
                &arg.ty,
                "a background refresh cannot have the caller's `&mut`; take a pool or another shared handle",
            ));
        }
        (Type::Reference(reference), _)
            if reference.lifetime.as_ref().is_none_or(|lifetime| lifetime.ident != "static") =>
        {
            (quote_spanned!(span=> #rt::own(#name)), quote!(#copy.lend()))
        }
        (_, Some([Type::Reference(_)])) => (
            quote_spanned!(span=> #name.map(#rt::own)),
            quote!(#copy.as_ref().map(#rt::Owned::lend)),
        ),
        _ => (quote!(#name), quote!(#copy)),
    })
}
