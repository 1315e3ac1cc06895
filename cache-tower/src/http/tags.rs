//! A request's tags: one for its path, and those that its route lists.

use std::borrow::Cow;
use std::sync::Arc;

use cache_core::Error;
use percent_encoding::percent_decode_str;

use super::Http;
use crate::web::Who;

/// The usual spelling of a number or a UUID. Extractors read `007` and `+7` as 7.
fn usual(text: &str) -> Cow<'_, str> {
    let is_word = !text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first));
    let is_usual_number =
        || !text.starts_with('0') && text.bytes().all(|byte| byte.is_ascii_digit());
    // A UUID has 32 digits.
    if text.len() < 32 && (is_word || is_usual_number()) {
        return text.into();
    } else if let Ok(uuid) = uuid::Uuid::try_parse(text) {
        return uuid.hyphenated().to_string().into();
    }
    let number = text
        .parse::<i128>()
        .map(|n| n.to_string())
        .or_else(|_| text.parse::<u128>().map(|n| n.to_string()));
    let decimal = || {
        text.parse::<f64>()
            .ok()
            .filter(|n| *n == 0.0 || (1e-30..1e30).contains(&n.abs()))
            .map(|n| (n + 0.0).to_string())
    };
    number.ok().or_else(decimal).map_or(text.into(), Cow::Owned)
}

/// The tag of a path as it is given, and with its ids in their usual spelling if that is another.
pub(crate) fn path_tags(path: &str) -> Vec<String> {
    let path = percent_decode_str(path).decode_utf8_lossy();
    let mut tags = vec![["path:", &path].concat()];
    if path.split('/').any(|segment| usual(segment) != segment) {
        tags.push(format!("path:{}", path.split('/').map(usual).collect::<Vec<_>>().join("/")));
    }
    tags
}

pub(crate) fn url_tags(url: &str) -> Result<Vec<String>, Error> {
    let uri = url.parse::<http::Uri>().ok().filter(|uri| uri.path().starts_with('/'));
    uri.map(|uri| path_tags(uri.path())).ok_or_else(|| {
        Error::Key(format!("`{url}` is neither a URL nor a path that starts with `/`").into())
    })
}

impl Http {
    /// The tags of a path in one audience, on a route whose writes change no other.
    pub(super) fn own_tags(&self, path: &str, who: Option<Who>) -> Vec<String> {
        let (true, Some(Who::One(identity) | Who::OneAuthorized(identity))) =
            (self.writes_own_audience, who)
        else {
            return Vec::new();
        };
        let identity: String = identity[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        path_tags(path).into_iter().map(|tag| format!("audience:{identity}:{tag}")).collect()
    }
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
            if template.matches('{').count() != template.matches('}').count() {
                return Err(format!("the tag `{template}` has a brace without its partner"));
            }
            fill(template, |name| parameters.iter().any(|known| known == name).then(String::new)).map_err(|name| {
                let known = if parameters.is_empty() { "it has none".into() } else { format!("it has `{}`", parameters.join("`, `")) };
                format!("the tag `{template}` names `{name}`, which is not a parameter of `{route}`; {known}")
            })?;
        }
        Ok(())
    }

    /// Stands for the templates, as `Call::tagged` asks.
    pub(super) const TAGGER: u32 = 1;

    /// The route's tags, in both spellings. Gives `None` for a tag that has a parameter which the path lacks.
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
        let spellings = |template: &String| {
            let (given, usual) = (
                fill(template, value).ok(),
                fill(template, |name| Some(usual(&value(name)?).into_owned())).ok(),
            );
            [(usual != given).then_some(usual), Some(given)].into_iter().flatten()
        };
        self.templates.iter().flat_map(spellings).collect()
    }
}
