//! Puts the pages under `docs/` into the rustdoc, so that each text is written once.

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Error, LitStr, Result, Token};

/// The text of a page, or of one of its sections: `manual!("macros", "`#[cached]`")`.
pub(crate) fn expand(input: TokenStream) -> Result<TokenStream> {
    let names = Punctuated::<LitStr, Token![,]>::parse_terminated.parse2(input)?;
    let mut names = names.iter().map(LitStr::value);
    let (page, section) = (names.next().unwrap_or_default(), names.next());
    let fail =
        |problem: String| Error::new(Span::call_site(), format!("docs/{page}.md: {problem}"));
    let root = std::env::var("CARGO_MANIFEST_DIR").unwrap_or_default();
    let text = std::fs::read_to_string(format!("{root}/docs/{page}.md"))
        .map_err(|error| fail(error.to_string()))?;
    let text = text.replace("\r\n", "\n");
    let part = match &section {
        Some(heading) => text.split("\n## ").find_map(|part| part.strip_prefix(heading.as_str())),
        None => text.split_once('\n').map(|(_title, rest)| rest),
    };
    let part = part.ok_or_else(|| fail(format!("it has no section {section:?}")))?;
    // A picture is not a part of the package.
    let lines: Vec<_> = part.lines().filter(|line| !line.starts_with("![")).collect();
    Ok(with_rustdoc_links(&lines.join("\n"), &page).to_token_stream())
}

/// Turns `](layers.md#limits)` into `](crate::manual::layers#limits)`. A link to another file leads to the contents.
fn with_rustdoc_links(text: &str, own_page: &str) -> String {
    let mut parts = text.split("](");
    let mut linked = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (target, rest) = part.split_once(')').unwrap_or((part, ""));
        let (file, anchor) = target.split_at(target.find('#').unwrap_or(target.len()));
        let page = if file.is_empty() { Some(own_page) } else { file.strip_suffix(".md") };
        linked += &match page.filter(|page| !page.contains('/')) {
            Some(page) => format!("](crate::manual::{page}{anchor}){rest}"),
            None if target.contains("://") => format!("]({part}"),
            None => format!("](crate::manual){rest}"),
        };
    }
    linked
}
