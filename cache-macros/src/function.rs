//! The function under an attribute: its arguments, its result and its body.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{
    Block, Error, Expr, FnArg, Ident, ItemFn, Pat, ReceiverKind, Result, ReturnType, Stmt, Type,
    parse_quote,
};

use crate::syntax::{hidden, without_impl_trait};

pub(crate) struct Function {
    pub(crate) item: ItemFn,
    /// What its future gives.
    pub(crate) output: Type,
    pub(crate) body: Block,
    pub(crate) args: Vec<Arg>,
}

pub(crate) struct Arg {
    /// The variable that holds it whole: its own name, or one that stands in for a pattern.
    pub(crate) name: Ident,
    pub(crate) ty: Type,
    /// As the user wrote it.
    pub(crate) pattern: Pat,
    /// The variables that the user's code sees.
    pub(crate) bindings: Vec<Ident>,
}

impl Arg {
    pub(crate) fn is_self(&self) -> bool {
        self.name == "self"
    }

    pub(crate) fn is_destructured(&self) -> bool {
        self.bindings.first() != Some(&self.name)
    }
}

impl Function {
    pub(crate) fn parse(attribute: &str, tokens: TokenStream) -> Result<Self> {
        let mut item: ItemFn = syn::parse2(tokens).map_err(|_| {
            Error::new(
                Span::call_site(),
                format!("`#[{attribute}]` goes on an async function that has a body"),
            )
        })?;
        let declared = match &item.sig.output {
            ReturnType::Default => parse_quote!(()),
            ReturnType::Type(_, ty) => (**ty).clone(),
        };
        let (output, body) = match item.sig.asyncness {
            Some(_) => (declared, (*item.block).clone()),
            None => future_output(declared).zip(boxed_body(&mut item.block).cloned()).ok_or_else(
                || {
                    Error::new_spanned(
                        item.sig.fn_token,
                        format!("`#[{attribute}]` needs an async function; write `async fn`"),
                    )
                },
            )?,
        };
        let args = item.sig.inputs.iter().enumerate().map(|(at, input)| arg(at, input)).collect();
        Ok(Self { item, output, body, args })
    }

    /// Whether `#[async_trait]` has rewritten it.
    pub(crate) fn is_boxed(&self) -> bool {
        self.item.sig.asyncness.is_none()
    }

    /// The function with another body.
    pub(crate) fn with_body(&self, body: TokenStream) -> TokenStream {
        let mut item = self.item.clone();
        let block = match item.sig.asyncness {
            Some(_) => Some(&mut *item.block),
            None => boxed_body(&mut item.block),
        };
        if let Some(block) = block {
            block.stmts = vec![Stmt::Expr(Expr::Verbatim(body), None)];
        }
        item.into_token_stream()
    }

    /// Makes the signature bind each argument whole. The body then needs [`rebind`](Self::rebind).
    pub(crate) fn bind_whole(&mut self) {
        for (input, arg) in self.item.sig.inputs.iter_mut().zip(&self.args) {
            match input {
                FnArg::Typed(typed) => *typed.pat = Pat::Verbatim(arg.name.to_token_stream()),
                // A signature with `mut self` is kept, since `self` cannot be bound again.
                FnArg::Receiver(_) => {}
            }
        }
    }

    /// Statements that give the body the patterns that [`bind_whole`](Self::bind_whole) took away.
    pub(crate) fn rebind<'a>(args: impl Iterator<Item = &'a Arg>) -> TokenStream {
        let patterns = args.filter(|arg| !arg.is_self() && !matches!(&arg.pattern, Pat::Ident(plain) if plain.mutability.is_none() && !arg.is_destructured()));
        let statements = patterns.map(|Arg { name, pattern, .. }| quote!(let #pattern = #name;));
        quote!(#(#statements)*)
    }

    /// An `async move` block around `body`, in which `?` and `return` infer as in the function.
    pub(crate) fn future(&self, prelude: &TokenStream, body: &Block) -> TokenStream {
        let (output, never) = (self.inferable_output(), hidden("never"));
        let statements = &body.stmts;
        quote!(async move {
            if let ::core::option::Option::Some(#never) = ::core::option::Option::None::<#output> {
                return #never;
            }
            #prelude
            { #(#statements)* }
        })
    }

    pub(crate) fn inferable_output(&self) -> Type {
        without_impl_trait(&self.output, &mut |_| parse_quote!(_))
    }
}

fn arg(at: usize, input: &FnArg) -> Arg {
    struct Bindings(Vec<Ident>);

    impl VisitMut for Bindings {
        fn visit_pat_ident_mut(&mut self, pattern: &mut syn::PatIdent) {
            self.0.push(pattern.ident.clone());
            visit_mut::visit_pat_ident_mut(self, pattern);
        }
    }

    match input {
        FnArg::Receiver(receiver) => {
            let name = Ident::new("self", receiver.self_token.span);
            let span = name.span();
            let ty = match &receiver.kind {
                ReceiverKind::Reference(_, _, mutable) => {
                    syn::parse_quote_spanned!(span=> &#mutable Self)
                }
                ReceiverKind::Typed(_, ty) => (**ty).clone(),
                _ => syn::parse_quote_spanned!(span=> Self),
            };
            let (mutable, stand_in) = (receiver.mutability, crate::syntax::self_stand_in());
            Arg {
                ty,
                pattern: Pat::Verbatim(quote!(#mutable #stand_in)),
                bindings: vec![name.clone()],
                name,
            }
        }
        FnArg::Typed(typed) => {
            let mut bindings = Bindings(Vec::new());
            bindings.visit_pat_mut(&mut typed.pat.clone());
            let name = match &*typed.pat {
                Pat::Ident(plain) if plain.by_ref.is_none() && plain.subpat.is_none() => {
                    plain.ident.clone()
                }
                _ => hidden(&format!("argument{at}")),
            };
            Arg {
                name,
                ty: (*typed.ty).clone(),
                pattern: (*typed.pat).clone(),
                bindings: bindings.0,
            }
        }
    }
}

/// The block in a body that ends in `Box::pin(async move { .. })`.
fn boxed_body(block: &mut Block) -> Option<&mut Block> {
    let Stmt::Expr(Expr::Call(call), None) = block.stmts.last_mut()? else { return None };
    let is_pin = matches!(&*call.func, Expr::Path(path) if path.path.segments.last().is_some_and(|last| last.ident == "pin"));
    match call.args.first_mut()? {
        Expr::Async(future) if is_pin => Some(&mut future.block),
        _ => None,
    }
}

/// The `T` of the outermost `Output = T`.
fn future_output(mut ty: Type) -> Option<Type> {
    struct Find(Option<Type>);

    impl VisitMut for Find {
        fn visit_assoc_type_mut(&mut self, binding: &mut syn::AssocType) {
            if binding.ident == "Output" {
                self.0.get_or_insert(binding.ty.clone());
            }
        }
    }

    let mut find = Find(None);
    find.visit_type_mut(&mut ty);
    find.0
}
