//! A request's tags: one for its path, and those that its route lists.

use std::sync::Arc;

use cache_core::Error;
use percent_encoding::percent_decode_str;

/// `/caf%C3%A9` and `/caf%c3%a9` are one resource, so they have one tag.
pub(super) fn path_tag(path: &str) -> String {
    format!("path:{}", percent_decode_str(path).decode_utf8_lossy())
}

pub(crate) fn url_tag(url: &str) -> Result<String, Error> {
    let uri = url.parse::<http::Uri>().ok().filter(|uri| uri.path().starts_with('/'));
    uri.map(|uri| path_tag(uri.path())).ok_or_else(|| {
        Error::Key(format!("`{url}` is neither a URL nor a path that starts with `/`").into())
    })
}

#[derive(Clone, Default)]
pub(crate) struct Tags {
    templates: Vec<String>,
    /// Finds the parameters in a path.
    route: Option<Arc<matchit::Router<()>>>,
}

/// The template, with each `{name}` replaced. Fails with what `value` did not know.
fn fill(template: &str, mut value: impl FnMut(&str) -> Option<String>) -> Result<String, &str> {
    let (mut tag, mut rest) = (String::new(), template);
    while let Some((before, open)) = rest.split_once('{') {
        let (name, after) = open.split_once('}').ok_or(open)?;
        tag.push_str(before);
        tag.push_str(&value(name.trim().trim_start_matches('*')).ok_or(name)?);
        rest = after;
    }
    Ok(tag + rest)
}

impl Tags {
    pub(crate) fn new(templates: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self {
            templates: templates.into_iter().map(|template| template.as_ref().to_owned()).collect(),
            route: None,
        }
    }

    /// Checks that the route has every parameter that the tags name.
    pub(crate) fn bind(&mut self, route: &str) -> Result<(), String> {
        let mut parameters = Vec::new();
        let _ = fill(route, |name| {
            parameters.push(name.to_owned());
            Some(String::new())
        });
        let mut router = matchit::Router::new();
        if !parameters.is_empty() && !self.templates.is_empty() {
            router.insert(route, ()).map_err(|error| error.to_string())?;
            self.route = Some(Arc::new(router));
        }
        for template in &self.templates {
            fill(template, |name| parameters.iter().any(|known| known == name).then(String::new)).map_err(|name| {
                let known = if parameters.is_empty() { "it has none".into() } else { format!("it has `{}`", parameters.join("`, `")) };
                format!("the tag `{template}` names `{name}`, which is not a parameter of `{route}`; {known}")
            })?;
        }
        Ok(())
    }

    /// Stands for the templates, as `Call::tagged` asks.
    pub(super) const TAGGER: u32 = 1;

    /// Gives `None` for a tag that has a parameter which the path lacks.
    pub(super) fn of(&self, path: &str) -> Vec<Option<String>> {
        let with_slash;
        let found = match self.route.as_ref().map(|route| (route, route.at(path))) {
            None => None,
            Some((_, Ok(found))) => Some(found),
            // Under `nest_service`, a route has a slash at its end that the path may not.
            Some((route, Err(_))) => {
                with_slash = format!("{path}/");
                route.at(&with_slash).ok()
            }
        };
        let parameters = found.map(|found| found.params);
        let value = |name: &str| {
            Some(
                percent_decode_str(parameters.as_ref()?.get(name)?)
                    .decode_utf8_lossy()
                    .into_owned(),
            )
        };
        std::iter::once(Some(path_tag(path)))
            .chain(self.templates.iter().map(|template| fill(template, value).ok()))
            .collect()
    }
}
