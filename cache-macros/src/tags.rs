//! Tag templates, such as `"user:{id}"` or `"org:{user.org}"`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, Expr, LitStr, Result};

use crate::attr::string;
use crate::syntax::ungroup;

pub(crate) fn templates(tags: &Expr) -> Result<Vec<&LitStr>> {
    match ungroup(tags) {
        Expr::Array(list) => list.elems.iter().map(string).collect(),
        _ => Err(Error::new_spanned(tags, "tags are a list of strings: `tags = [\"user:{id}\"]`")),
    }
}

/// An expression that makes the tag. `resolve` turns what is in braces into an expression.
pub(crate) fn render(
    template: &LitStr,
    resolve: &dyn Fn(&str, &LitStr) -> Result<TokenStream>,
) -> Result<TokenStream> {
    let (text, mut format, mut values) = (template.value(), String::new(), Vec::new());
    let mut rest = text.as_str();
    while let Some(at) = rest.find(['{', '}']) {
        let (before, from) = rest.split_at(at);
        format.push_str(before);
        if from.starts_with("{{") || from.starts_with("}}") {
            format.push_str(&from[..2]);
            rest = &from[2..];
            continue;
        }
        let (inside, after) =
            from.strip_prefix('{').and_then(|open| open.split_once('}')).ok_or_else(|| {
                Error::new_spanned(
                    template,
                    "this tag has an unmatched brace; write `{{` or `}}` for a brace itself",
                )
            })?;
        let (name, style) = inside.split_once(':').unwrap_or((inside, ""));
        values.push(resolve(name.trim(), template)?);
        format.push_str(&format!("{{:{style}}}"));
        rest = after;
    }
    let format = LitStr::new(&(format + rest), proc_macro2::Span::call_site());
    Ok(quote!(::std::format!(#format #(, #values)*)))
}

/// `variable`, followed by the fields in `path` after its first word.
pub(crate) fn with_fields(
    variable: TokenStream,
    path: &str,
    template: &LitStr,
) -> Result<TokenStream> {
    let fields = path.find('.').map_or("", |dot| &path[dot..]);
    let fields: TokenStream = LitStr::new(fields, template.span()).parse()?;
    Ok(quote!(#variable #fields))
}

pub(crate) fn first_word(path: &str) -> &str {
    path.split('.').next().unwrap_or(path)
}

/// A number that stands for these templates. Zero means no tags, and one is taken by `Cache::tags`.
pub(crate) fn tagger(templates: &[&LitStr]) -> u32 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    let texts: Vec<String> = templates.iter().map(|template| template.value()).collect();
    if texts.is_empty() {
        0
    } else {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(texts) as u32 | 2
    }
}
