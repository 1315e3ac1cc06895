//! The key of a `#[cached]` function, and its tags.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::visit_mut::VisitMut;
use syn::{Error, Expr, Ident, LitStr, Pat, Result, Type, parse_quote};

use crate::attr::{Given, unknown};
use crate::function::{Arg, Function};
use crate::part::{self, MAX_PARTS, Part, text_of};
use crate::syntax::{
    arguments_of, core, find_word, hidden, ident_of, strip_references, ungroup_type, uses,
    with_lifetimes,
};
use crate::tags;

pub(super) struct Key<'a> {
    function: &'a Function,
    pub(super) parts: Vec<Part>,
    pub(super) batch: Option<Batch<'a>>,
    templates: Vec<&'a LitStr>,
}

pub(super) struct Batch<'a> {
    pub(super) arg: &'a Arg,
    /// Which part of the key each id is.
    pub(super) part: usize,
}

impl Batch<'_> {
    /// Gives the list's name to the ids in `missing`.
    pub(super) fn bind_ids(&self, missing: &Ident) -> TokenStream {
        let ids = &self.arg.name;
        match ungroup_type(&self.arg.ty) {
            Type::Reference(syn::TypeReference { elem: list, .. }) => {
                quote!(let #ids: &#list = &#missing;)
            }
            list => quote!(let #ids: #list = #missing;),
        }
    }
}

impl<'a> Key<'a> {
    pub(super) fn new(given: &'a Given, function: &'a Function) -> Result<Self> {
        let skipped = given
            .list("skip")
            .iter()
            .map(|expr| binding(function, expr))
            .collect::<Result<Vec<_>>>()?;
        // An instance that has its own cache need not be told from others.
        let is_skipped = |name: &Ident| {
            skipped.contains(&name)
                || name == "self" && given.value("cache").is_some_and(|cache| uses(cache, name))
        };
        let mut parts = Vec::new();
        if let Some(key) = given.value("key") {
            for expr in part::split(key)? {
                if let Some(name) = ident_of(expr).filter(|name| skipped.contains(name)) {
                    return Err(Error::new_spanned(
                        name,
                        format!("`{name}` is in both `key` and `skip`; remove it from one"),
                    ));
                }
                parts.push(explicit_part(function, expr)?);
            }
            if let Some(name) = function
                .args
                .iter()
                .flat_map(|arg| &arg.bindings)
                .find(|name| !is_skipped(name) && !uses(key, name))
            {
                return Err(Error::new_spanned(
                    name,
                    format!(
                        "`{name}` is not in the key; add it to `key`, or to `skip(..)` if the result does not depend on it"
                    ),
                ));
            }
        } else {
            for arg in function.args.iter().filter(|arg| !arg.bindings.iter().all(is_skipped)) {
                if let Some(name) = arg.bindings.iter().find(|name| is_skipped(name)) {
                    return Err(Error::new_spanned(
                        name,
                        "only part of this argument is skipped; list the rest in `key = (..)`",
                    ));
                }
                parts.push(Part::of_arg(arg));
            }
        }
        if let Some(extra) = parts.get(MAX_PARTS) {
            return Err(part::too_many(extra.span));
        }
        if given.name("cache").is_none() {
            let unnamed = function.args.iter().filter(|arg| arg.bindings.is_empty());
            let hidden = unnamed.filter_map(|arg| generic_word(function, &arg.ty));
            let mut hidden = hidden
                .chain(parts.iter().filter_map(|part| phantom_word(function, part.ty.as_ref()?)));
            if let Some(word) = hidden.next() {
                let message = format!(
                    "the key may not tell one `{word}` from another; give it a cache of its own with `cache = EXPR`"
                );
                return Err(Error::new_spanned(word, message));
            }
        }
        let batch = given.value("batch").map(|ids| batch(function, ids, &mut parts)).transpose()?;
        let templates = given.value("tags").map_or(Ok(Vec::new()), tags::templates)?;
        Ok(Self { function, parts, batch, templates })
    }

    /// The variables that hold references to the parts.
    pub(super) fn variables(&self) -> Vec<Ident> {
        (0..self.parts.len()).map(|at| hidden(&format!("part{at}"))).collect()
    }

    /// Statements that bind [`variables`](Self::variables), all but a batch's id.
    pub(super) fn bind(&self) -> TokenStream {
        let mut statements: TokenStream = self
            .function
            .args
            .iter()
            .map(|arg| peek_into(arg, &Part::of_arg(arg).borrow))
            .collect();
        for (at, (variable, Part { borrow, .. })) in
            self.variables().iter().zip(&self.parts).enumerate()
        {
            if self.batch.as_ref().is_none_or(|batch| batch.part != at) {
                statements.extend(quote! {
                    #[allow(clippy::all, clippy::pedantic, trivial_casts, trivial_numeric_casts, unused_parens)]
                    let #variable = #borrow;
                });
            }
        }
        statements
    }

    pub(super) fn tagger(&self) -> u32 {
        tags::tagger(&self.templates)
    }

    /// Adds the tags to `call`, given [`variables`](Self::variables).
    pub(super) fn tagged(&self, call: TokenStream) -> Result<TokenStream> {
        if self.templates.is_empty() {
            return Ok(call);
        }
        let tags = self
            .templates
            .iter()
            .map(|template| tags::render(template, &|path, template| self.resolve(path, template)));
        let (tags, tagger) = (tags.collect::<Result<Vec<_>>>()?, self.tagger());
        Ok(quote!(#call.tagged(#tagger, [#(#tags),*])))
    }

    fn resolve(&self, path: &str, template: &LitStr) -> Result<TokenStream> {
        let word = tags::first_word(path);
        for (part, variable) in self.parts.iter().zip(self.variables()) {
            let whole = self.function.args.iter().find(|arg| text_of(&arg.name) == part.text);
            let value = match whole.and_then(|arg| {
                Some((arg, arg.bindings.iter().find(|name| text_of(name) == word)?))
            }) {
                _ if part.text == path => quote!(#variable),
                Some((arg, name)) if arg.is_destructured() => {
                    let peek = peek_into(arg, &quote!(#variable));
                    tags::with_fields(quote!({ #peek #name }), path, template)?
                }
                _ if part.text == word => tags::with_fields(quote!(#variable), path, template)?,
                _ => continue,
            };
            if self.is_generic(part) {
                return Err(Error::new_spanned(
                    template,
                    format!(
                        "`{word}` is generic, so a tag cannot show it; key it as `EXPR as TYPE`"
                    ),
                ));
            }
            return Ok(value);
        }
        if self.function.args.iter().flat_map(|arg| &arg.bindings).any(|name| text_of(name) == word)
        {
            return Err(Error::new_spanned(
                template,
                format!("a tag may depend only on the key; make `{path}` a part of it"),
            ));
        }
        Err(unknown("key part", path, template, self.parts.iter().map(|part| &part.text)))
    }

    pub(super) fn is_generic(&self, part: &Part) -> bool {
        generic_word(self.function, &part.ty).is_some()
    }

    /// The key's type in the handle, and whether it has the `lifetime`.
    pub(super) fn handle_type(&self, lifetime: &str) -> (TokenStream, bool) {
        let (core, mut borrows) = (core(Span::call_site()), false);
        let parts: Vec<Type> = self
            .parts
            .iter()
            .map(|part| {
                let Some(ty) = part.ty.as_ref().filter(|_| !self.is_generic(part)) else {
                    return parse_quote!(#core::AnyKey);
                };
                let ty = match (
                    arguments_of(ty, "String").as_deref(),
                    arguments_of(ty, "Vec").as_deref(),
                ) {
                    (Some([]), _) => parse_quote!(str),
                    (_, Some([item])) => parse_quote!([#item]),
                    _ => ty.clone(),
                };
                let (ty, has_lifetimes) = with_lifetimes(&ty, lifetime);
                borrows |= has_lifetimes;
                ty
            })
            .collect();
        (quote!((#(#core::Part<#parts>,)*)), borrows)
    }
}

/// An `impl`, or one of the function's type or const parameters.
pub(super) fn generic_word(function: &Function, tokens: impl ToTokens) -> Option<Ident> {
    let generics = &function.item.sig.generics;
    let names: Vec<_> = generics
        .type_params()
        .map(|param| &param.ident)
        .chain(generics.const_params().map(|param| &param.ident))
        .collect();
    find_word(tokens, &|word| word == "impl" || names.contains(&word))
}

/// A type parameter that need not show in the value, as in `Id<T>` or `PhantomData<T>`.
fn phantom_word(function: &Function, ty: &Type) -> Option<Ident> {
    const CONTAINERS: &str = "Arc BTreeMap BTreeSet Box Cow HashMap HashSet Option Range RangeInclusive Rc Secret Vec VecDeque";
    struct Find<'a>(&'a Function, Option<Ident>);
    impl VisitMut for Find<'_> {
        fn visit_type_path_mut(&mut self, path: &mut syn::TypePath) {
            if let Some(last) = path
                .path
                .segments
                .last()
                .filter(|last| !CONTAINERS.split(' ').any(|name| last.ident == name))
            {
                self.1 = self.1.take().or(generic_word(self.0, &last.arguments));
            }
            syn::visit_mut::visit_type_path_mut(self, path);
        }
    }
    let mut find = Find(function, None);
    find.visit_type_mut(&mut ty.clone());
    find.1
}

/// Binds a pattern's variables to references into `borrowed`, for keys, tags and `store_if`.
fn peek_into(arg: &Arg, borrowed: &TokenStream) -> TokenStream {
    struct ByReference;

    impl VisitMut for ByReference {
        fn visit_pat_mut(&mut self, pattern: &mut Pat) {
            while let Pat::Reference(reference) = pattern {
                *pattern = (*reference.pat).clone();
            }
            if let Pat::Ident(binding) = pattern {
                (binding.by_ref, binding.mutability) = (None, None);
            }
            syn::visit_mut::visit_pat_mut(self, pattern);
        }
    }

    if !arg.is_destructured() || arg.bindings.is_empty() {
        return TokenStream::new();
    }
    let mut pattern = arg.pattern.clone();
    ByReference.visit_pat_mut(&mut pattern);
    quote!(#[allow(unused_variables, clippy::all, clippy::pedantic)] let #pattern = #borrowed;)
}

fn binding<'a>(function: &'a Function, expr: &Expr) -> Result<&'a Ident> {
    let names = || function.args.iter().flat_map(|arg| &arg.bindings);
    names()
        .find(|name| ident_of(expr) == Some(name))
        .ok_or_else(|| unknown("argument", &text_of(expr), expr, names().map(text_of)))
}

fn explicit_part(function: &Function, expr: &Expr) -> Result<Part> {
    let pattern_of = |name: &Ident| {
        function.args.iter().find(|arg| arg.is_destructured() && arg.bindings.contains(name))
    };
    let mut part = Part::of_expr(expr, &function.args, |name| pattern_of(name).is_some());
    if let (None, Some(_)) = (&part.ty, ident_of(expr)) {
        let name = binding(function, expr)?;
        part.ty = pattern_of(name).and_then(|arg| type_in_tuple(&arg.pattern, &arg.ty, name));
    }
    match part.ty {
        Some(_) => Ok(part),
        None => Err(Error::new_spanned(
            expr,
            format!("give this part's type, for the handle: `{} as TYPE`", part.text),
        )),
    }
}

fn type_in_tuple(pattern: &Pat, ty: &Type, name: &Ident) -> Option<Type> {
    match (pattern, strip_references(ty).0) {
        (Pat::Ident(binding), ty) if binding.ident == *name => Some(ty.clone()),
        (Pat::Reference(inner), ty) => type_in_tuple(&inner.pat, ty, name),
        (Pat::Tuple(patterns), Type::Tuple(types)) if patterns.elems.len() == types.elems.len() => {
            patterns
                .elems
                .iter()
                .zip(&types.elems)
                .find_map(|(pattern, ty)| type_in_tuple(pattern, ty, name))
        }
        _ => None,
    }
}

/// Turns the part that is the list of ids into one id.
fn batch<'a>(function: &'a Function, ids: &Expr, parts: &mut [Part]) -> Result<Batch<'a>> {
    let name = binding(function, ids)?;
    let arg = function.args.iter().find(|arg| arg.name == *name);
    let (Some(arg), Some(at)) = (arg, parts.iter().position(|part| part.text == text_of(name)))
    else {
        return Err(Error::new_spanned(
            ids,
            format!("`{name}` must be a whole argument, and a part of the key"),
        ));
    };
    let list = strip_references(&arg.ty).0;
    let id = match (list, arguments_of(list, "Vec").as_deref()) {
        (Type::Slice(slice), _) => &*slice.elem,
        (_, Some([id])) => id,
        _ => {
            return Err(Error::new_spanned(
                &arg.ty,
                "the ids of a batch are a slice or a `Vec`, such as `&[u64]`",
            ));
        }
    };
    let output = &function.output;
    let value = arguments_of(output, "Result").and_then(|types| types.first().copied());
    let value = value.unwrap_or(output);
    if ["Vec", "Option", "BTreeMap", "HashSet"]
        .iter()
        .any(|name| arguments_of(value, name).is_some())
    {
        return Err(Error::new_spanned(
            value,
            "a `batch` function returns a `HashMap` from its ids",
        ));
    }
    parts[at].ty = Some(ungroup_type(id).clone());
    Ok(Batch { arg, part: at })
}
