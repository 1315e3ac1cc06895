//! The parts of a key: an argument, or `EXPR as TYPE`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Expr, Result, Type};

use crate::function::Arg;
use crate::syntax::{ident_of, strip_references, ungroup, ungroup_type};

/// `cache-core` has handles for keys of up to this many parts.
pub(crate) const MAX_PARTS: usize = 10;

pub(crate) struct Part {
    /// What a tag calls it.
    pub(crate) text: String,
    /// An expression that borrows it.
    pub(crate) borrow: TokenStream,
    /// What `borrow` refers to, if that is known.
    pub(crate) ty: Option<Type>,
    pub(crate) span: Span,
}

pub(crate) fn text_of(tokens: impl ToTokens) -> String {
    tokens.into_token_stream().to_string().replace(char::is_whitespace, "").replace("r#", "")
}

/// The expressions of `key = (a, b)` or `key = a`.
pub(crate) fn split(key: &Expr) -> Result<Vec<&Expr>> {
    let parts = match ungroup(key) {
        Expr::Tuple(tuple) => tuple.elems.iter().map(ungroup).collect(),
        Expr::Paren(inner) => vec![ungroup(&inner.expr)],
        one => vec![one],
    };
    match parts.get(MAX_PARTS) {
        Some(extra) => Err(too_many(extra.span())),
        None => Ok(parts),
    }
}

pub(crate) fn too_many(span: Span) -> Error {
    Error::new(
        span,
        format!("there can be at most {MAX_PARTS} of these; put some of them in a struct"),
    )
}

impl Part {
    pub(crate) fn of_arg(arg: &Arg) -> Self {
        let (ty, depth) = strip_references(&arg.ty);
        let (name, stars) = (&arg.name, std::iter::repeat_n(quote!(*), depth));
        Self {
            text: text_of(name),
            borrow: quote!(&#(#stars)* #name),
            ty: Some(ty.clone()),
            span: if arg.is_self() { name.span() } else { arg.pattern.span() },
        }
    }

    /// `by_reference` says whether a variable is a pattern's, and so bound to a reference here.
    pub(crate) fn of_expr(
        expr: &Expr,
        args: &[Arg],
        by_reference: impl Fn(&syn::Ident) -> bool,
    ) -> Self {
        let span = expr.span();
        if let Some(arg) = args.iter().find(|arg| ident_of(expr) == Some(&arg.name)) {
            return Self { span, ..Self::of_arg(arg) };
        }
        let (value, ty) = match expr {
            Expr::Cast(cast) => (ungroup(&cast.expr), Some(ungroup_type(&cast.ty))),
            _ => (expr, None),
        };
        let place = match ident_of(value) {
            Some(name) if by_reference(name) => quote!((*#name)),
            _ => quote!((#value)),
        };
        let is_place = matches!(value, Expr::Path(_) | Expr::Field(_) | Expr::Index(_));
        let borrow = match ty {
            None => quote!(&#place),
            Some(ty) if is_primitive(ty) => quote!(&(#place as #ty)),
            Some(Type::Reference(reference)) => {
                let (inner, borrow) = (&reference.elem, is_place.then(|| quote!(&)));
                quote_spanned!(Span::call_site()=> (#borrow #place) as &#inner)
            }
            Some(ty) => quote!((&#place) as &#ty),
        };
        Self { text: text_of(value), borrow, ty: ty.map(|ty| strip_references(ty).0.clone()), span }
    }
}

fn is_primitive(ty: &Type) -> bool {
    let numbers = "u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64";
    numbers.split(' ').any(|number| text_of(ty) == number)
}
