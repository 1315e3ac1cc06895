//! `#[invalidates]`.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Expr, LitStr, Result};

use crate::attr::{Item, Options, unknown};
use crate::function::Function;
use crate::part::{self, Part, text_of};
use crate::syntax::{hidden, ident_of, runtime};
use crate::tags;

pub(crate) fn expand(mut options: Options, function: Function) -> Result<TokenStream> {
    let is_autocommit = |item: &mut Item| matches!(item, Item::Bare(word) if ident_of(word).is_some_and(|word| word == "autocommit"));
    let autocommit = options.0.extract_if(.., is_autocommit).count() > 0;
    crate::transaction::refuse(
        &function,
        autocommit,
        "the cache would be invalidated before this transaction commits, and could load the old row again",
    )?;
    let rt = runtime(Span::call_site());
    // `key`, `tags` and `clear` apply to the caches before them.
    let (mut guards, mut caches, mut used) = (Vec::new(), Vec::<Expr>::new(), false);
    for item in options.0 {
        let needs_cache = |at: &dyn quote::ToTokens| {
            Error::new_spanned(at, "name the cache first: `#[invalidates(user_cache(), key = id)]`")
        };
        match item {
            Item::Bare(word) if ident_of(&word).is_some_and(|word| word == "clear") => {
                caches.first().ok_or_else(|| needs_cache(&word))?;
                guards.extend(
                    caches.iter().map(|cache| quote!(#rt::Whole::clearing((#cache).__store()))),
                );
            }
            Item::Bare(cache) => {
                if std::mem::take(&mut used) {
                    caches.clear();
                }
                caches.push(cache);
                continue;
            }
            Item::Named(name, key) if name == "key" => {
                caches.first().ok_or_else(|| needs_cache(&name))?;
                let parts: Vec<_> = part::split(&key)?
                    .into_iter()
                    .map(|expr| Part::of_expr(expr, &function.args, |_| false).borrow)
                    .collect();
                let span = Span::call_site().located_at(key.span());
                guards.extend(caches.iter().map(|cache| quote_spanned!(span=> #rt::key_invalidation((#cache).__store(), (#(#parts,)*)))));
            }
            Item::Named(name, list) if name == "tags" => {
                for template in tags::templates(&list)? {
                    let tag = tags::render(template, &|path, template| {
                        resolve(&function, path, template)
                    })?;
                    guards.push(match caches.first() {
                        Some(cache) => {
                            quote!(#rt::Whole::tag_invalidation((#cache).__store(), &#tag))
                        }
                        None => quote!(#rt::tag_invalidation(&#tag)),
                    });
                }
            }
            Item::Named(name, _) => {
                return Err(unknown(
                    "option",
                    &name.to_string(),
                    &name,
                    ["key", "tags", "clear"].into_iter(),
                ));
            }
        }
        used = true;
    }
    if let Some(cache) = caches.first().filter(|_| !used) {
        return Err(Error::new_spanned(
            cache,
            "say what to invalidate in this cache: add `key = ..`, `tags = [..]` or `clear`",
        ));
    }
    if guards.is_empty() {
        return Err(Error::new(
            Span::call_site(),
            "say what to invalidate: `user_cache(), key = id`, or `tags = [\"user:{id}\"]`",
        ));
    }
    let (pending, result) = (hidden("pending"), hidden("result"));
    let body = function.future(&TokenStream::new(), &function.body);
    Ok(function.with_body(quote! {
        #[allow(clippy::all, clippy::pedantic, trivial_casts, trivial_numeric_casts, unused_parens)]
        let #pending = [#(#guards),*];
        let #result = #body.await;
        #rt::finish(#pending, {
            #[allow(unused_imports)]
            use #rt::{IsNoResult as _, IsResult as _};
            (&#rt::Maybe(&#result)).has_failed()
        }).await;
        #result
    }))
}

fn resolve(function: &Function, path: &str, template: &LitStr) -> Result<TokenStream> {
    let mut names = function.args.iter().flat_map(|arg| &arg.bindings);
    match names.clone().find(|name| text_of(name) == tags::first_word(path)) {
        Some(name) => tags::with_fields(quote!(#name), path, template),
        None => {
            Err(unknown("argument", tags::first_word(path), template, names.by_ref().map(text_of)))
        }
    }
}
