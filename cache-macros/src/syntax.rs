//! Small questions about syntax, and small rewrites of it.

use proc_macro_crate::FoundCrate;
use proc_macro2::{Group, Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote_spanned};
use syn::visit_mut::{self, VisitMut};
use syn::{Expr, GenericArgument, Ident, Lifetime, PathArguments, Type, parse_quote};

/// The path to `cache-core`, under whatever name the user's crate gave it.
pub(crate) fn core(span: Span) -> TokenStream {
    let name = match proc_macro_crate::crate_name("cache-core") {
        Ok(FoundCrate::Name(name)) => Ident::new(&name, span),
        _ => Ident::new("cache_core", span),
    };
    quote_spanned!(span=> ::#name)
}

pub(crate) fn runtime(span: Span) -> TokenStream {
    let core = core(span);
    quote_spanned!(span=> #core::expansion)
}

/// A name that the user's code cannot see or shadow.
pub(crate) fn hidden(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// [`hidden`], with errors about it shown at `span`.
pub(crate) fn hidden_at(name: &str, span: Span) -> Ident {
    Ident::new(name, Span::mixed_site().located_at(span))
}

/// Removes the invisible brackets that `macro_rules!` puts around a fragment.
pub(crate) fn ungroup(expr: &Expr) -> &Expr {
    match expr {
        Expr::Group(group) => ungroup(&group.expr),
        _ => expr,
    }
}

pub(crate) fn ungroup_type(ty: &Type) -> &Type {
    match ty {
        Type::Group(inner) => ungroup_type(&inner.elem),
        Type::Paren(inner) => ungroup_type(&inner.elem),
        _ => ty,
    }
}

pub(crate) fn ident_of(expr: &Expr) -> Option<&Ident> {
    match ungroup(expr) {
        Expr::Path(path) => path.path.get_ident(),
        _ => None,
    }
}

/// What is behind any references, and how many there are.
pub(crate) fn strip_references(ty: &Type) -> (&Type, usize) {
    match ungroup_type(ty) {
        Type::Reference(reference) => {
            let (inner, depth) = strip_references(&reference.elem);
            (inner, depth + 1)
        }
        ty => (ty, 0),
    }
}

/// The type arguments of `ty`, if the last word of its path is `name`.
pub(crate) fn arguments_of<'a>(ty: &'a Type, name: &str) -> Option<Vec<&'a Type>> {
    let Type::Path(path) = ungroup_type(ty) else { return None };
    let last = path.path.segments.last().filter(|last| last.ident == name)?;
    let PathArguments::AngleBracketed(arguments) = &last.arguments else { return Some(Vec::new()) };
    Some(
        arguments
            .args
            .iter()
            .filter_map(
                |argument| if let GenericArgument::Type(ty) = argument { Some(ty) } else { None },
            )
            .collect(),
    )
}

/// The first identifier in `tokens` that passes `test`.
pub(crate) fn find_word(tokens: impl ToTokens, test: &dyn Fn(&Ident) -> bool) -> Option<Ident> {
    tokens.into_token_stream().into_iter().find_map(|token| match token {
        TokenTree::Ident(word) if test(&word) => Some(word),
        TokenTree::Group(group) => find_word(group.stream(), test),
        _ => None,
    })
}

/// Whether `expr` uses the variable, rather than a field or a method of its name.
pub(crate) fn uses(tokens: impl ToTokens, variable: &Ident) -> bool {
    let mut dots = 0;
    tokens.into_token_stream().into_iter().any(|token| {
        let is_member = dots == 1;
        dots = if matches!(&token, TokenTree::Punct(punct) if punct.as_char() == '.') {
            dots + 1
        } else {
            0
        };
        match token {
            TokenTree::Ident(word) => word == *variable && !is_member,
            TokenTree::Group(group) => uses(group.stream(), variable),
            TokenTree::Literal(text) => ["}", ":"]
                .iter()
                .any(|end| text.to_string().contains(&format!("{{{variable}{end}"))),
            TokenTree::Punct(_) => false,
        }
    })
}

/// Gives every lifetime but `'static` this name, elided ones too. Also says if there were any.
pub(crate) fn with_lifetimes(ty: &Type, name: &str) -> (Type, bool) {
    struct Rename(Lifetime, bool);

    impl VisitMut for Rename {
        fn visit_type_mut(&mut self, ty: &mut Type) {
            match ty {
                // These bind their own.
                Type::FnPtr(_) => return,
                Type::Reference(reference) if reference.lifetime.is_none() => {
                    reference.lifetime = Some(parse_quote!('_))
                }
                _ => {}
            }
            visit_mut::visit_type_mut(self, ty);
        }

        fn visit_parenthesized_generic_arguments_mut(
            &mut self,
            _: &mut syn::ParenthesizedGenericArguments,
        ) {
        }

        fn visit_lifetime_mut(&mut self, lifetime: &mut Lifetime) {
            if lifetime.ident != "static" {
                (*lifetime, self.1) = (self.0.clone(), true);
            }
        }
    }

    let (mut ty, mut rename) = (ty.clone(), Rename(Lifetime::new(name, Span::call_site()), false));
    rename.visit_type_mut(&mut ty);
    (ty, rename.1)
}

/// Replaces each `impl Trait` with what `replacement` makes of it.
pub(crate) fn without_impl_trait(
    ty: &Type,
    replacement: &mut dyn FnMut(&syn::TypeImplTrait) -> Type,
) -> Type {
    struct Replace<'a>(&'a mut dyn FnMut(&syn::TypeImplTrait) -> Type);

    impl VisitMut for Replace<'_> {
        fn visit_type_mut(&mut self, ty: &mut Type) {
            visit_mut::visit_type_mut(self, ty);
            if let Type::ImplTrait(bounds) = ty {
                *ty = (self.0)(bounds);
            }
        }
    }

    let mut ty = ty.clone();
    Replace(replacement).visit_type_mut(&mut ty);
    ty
}

/// What `self` is called in a closure, which cannot have a parameter of that name.
pub(crate) fn self_stand_in() -> Ident {
    format_ident!("this_receiver")
}

/// Renames `self` in a body, and notes whether it has `Self`. Nested items have their own.
#[derive(Default)]
pub(crate) struct RenameSelf {
    pub(crate) saw_self_type: bool,
}

impl RenameSelf {
    pub(crate) fn tokens(&mut self, tokens: TokenStream) -> TokenStream {
        let mut tokens = tokens.into_iter().peekable();
        std::iter::from_fn(|| {
            Some(match tokens.next()? {
                TokenTree::Ident(mut word) => {
                    if word != "self" || !matches!(tokens.peek(), Some(TokenTree::Punct(next)) if next.as_char() == ':') {
                        self.word(&mut word);
                    }
                    word.into()
                }
                TokenTree::Group(group) => {
                    let mut renamed = Group::new(group.delimiter(), self.tokens(group.stream()));
                    renamed.set_span(group.span());
                    renamed.into()
                }
                other => other,
            })
        })
        .collect()
    }

    fn word(&mut self, word: &mut Ident) {
        self.saw_self_type |= word == "Self";
        if word == "self" {
            *word = self_stand_in();
        }
    }
}

impl VisitMut for RenameSelf {
    fn visit_item_mut(&mut self, _: &mut syn::Item) {}

    fn visit_path_mut(&mut self, path: &mut syn::Path) {
        let is_variable = path.segments.len() == 1;
        if let Some(first) =
            path.segments.first_mut().filter(|first| is_variable || first.ident != "self")
        {
            self.word(&mut first.ident);
        }
        visit_mut::visit_path_mut(self, path);
    }

    fn visit_macro_mut(&mut self, call: &mut syn::Macro) {
        call.tokens = self.tokens(std::mem::take(&mut call.tokens));
    }
}
