//! The `[[routes]]` of a config file.

use std::collections::HashMap;

use cache_core::adapter::{Table, Word};
use cache_core::{FileError, Policy, Strategy};

use super::Route;
use crate::web::Web;
use crate::{
    Audience, CacheLayer, ConcurrencyLimitLayer, NegativeCacheLayer, QuotaCacheLayer, StrategyLayer,
};

const STRATEGIES: [&str; 6] = ["ttl", "refresh", "quota", "lock", "negative", "http"];

/// The keys of any route, of a cached one, and of a cached path.
const ROUTE_KEYS: [&str; 4] = ["path", "grpc", "strategy", "limit"];
const CACHE_KEYS: [&str; 6] =
    ["audience", "tags", "allow_authorization", "ignore_cookies", "max_body", "max_body_time"];
const PATH_KEYS: [&str; 5] =
    ["amount", "query", "max_variants", "writes_own_audience", "follow_cdn_cache_control"];

pub(super) type Audiences = HashMap<String, Audience>;

pub(super) fn route(table: &Table<'_>, audiences: &Audiences) -> Result<Route, FileError> {
    table.only(&[&ROUTE_KEYS[..], &CACHE_KEYS, &PATH_KEYS].concat(), true)?;
    let mut route = match (table.word("path")?, table.word("grpc")?) {
        (Some(path), None) => Route::path(path.text),
        (None, Some(method)) => Route::grpc(method.text),
        _ => {
            return Err(table.error(
                "grpc",
                "a route has either `path = \"/..\"` or `grpc = \"package.Service/Method\"`",
            ));
        }
    };
    if let Some(limit) = table.table("limit")? {
        route = route.limit(self::limit(&limit, audiences)?);
    }
    let Some(strategy) = table.word("strategy")? else {
        return match table.keys().find(|key| !ROUTE_KEYS.contains(&key.text)) {
            Some(key) => Err(key.error(format!(
                "`{}` needs a strategy; add `strategy = \"ttl\"` or another",
                key.text
            ))),
            None if route.limit.is_none() => {
                Err(table
                    .error("", "this route does nothing; give it a `strategy`, a `limit` or both"))
            }
            None => Ok(route),
        };
    };
    let name = strategy.text.to_lowercase();
    if !STRATEGIES.contains(&name.as_str()) {
        return Err(strategy.unknown("strategy", &STRATEGIES));
    }
    let missing = "a cached route must say who may share its responses; add `audience = \"public\"`, `\"header:NAME\"` or `\"cookie:NAME\"`";
    let audience =
        audience(table, "audience", audiences)?.ok_or_else(|| table.error("strategy", missing))?;
    if name != "quota" && table.has("amount") {
        return Err(table.error(
            "amount",
            format!("`amount` means nothing for the `{name}` strategy; remove it"),
        ));
    }
    if route.is_grpc {
        grpc(route, table, &name, audience)
    } else {
        http(route, table, &name, audience)
    }
}

fn policy(strategy: &str) -> Policy<crate::CachedResponse> {
    Policy::new(match strategy {
        "refresh" => Strategy::Refresh,
        "lock" => Strategy::Lock,
        _ => Strategy::Ttl,
    })
}

fn http(
    route: Route,
    table: &Table<'_>,
    strategy: &str,
    audience: Audience,
) -> Result<Route, FileError> {
    let spec = match strategy {
        "http" => CacheLayer::by_headers(audience).shared,
        "negative" => NegativeCacheLayer::http(audience).shared,
        "quota" => {
            let pointer = table
                .word("amount")?
                .filter(|pointer| pointer.text.is_empty() || pointer.text.starts_with('/'));
            let pointer = pointer.ok_or_else(|| {
                table.error(
                    "amount",
                    "`quota` needs a JSON pointer to the amount, such as `amount = \"/remaining\"`",
                )
            })?;
            QuotaCacheLayer::http(audience, pointer.text.to_owned()).shared
        }
        _ => CacheLayer::http(audience, policy(strategy)).shared,
    };
    let mut layer = common(CacheLayer::new(spec.spec.clone()), table)?;
    if let Some(tags) = table.words("tags")? {
        layer = layer.tags(tags.iter().map(|tag| tag.text));
        layer
            .shared
            .spec
            .protocol
            .tags
            .clone()
            .bind(&route.pattern)
            .map_err(|problem| table.error("tags", problem))?;
    }
    if let Some(names) = table.words("query")? {
        layer = layer.query(names.iter().map(|name| name.text));
    }
    layer = switch(layer, table, "writes_own_audience", StrategyLayer::writes_own_audience)?;
    layer =
        switch(layer, table, "follow_cdn_cache_control", StrategyLayer::follow_cdn_cache_control)?;
    Ok(route
        .cache(table.count("max_variants")?.into_iter().fold(layer, StrategyLayer::max_variants)))
}

#[cfg(feature = "grpc")]
fn grpc(
    route: Route,
    table: &Table<'_>,
    strategy: &str,
    audience: Audience,
) -> Result<Route, FileError> {
    let methods = [&route.pattern];
    let spec = match strategy {
        "http" => {
            return Err(
                table.error("strategy", "the `http` strategy is for paths; use `ttl` or another")
            );
        }
        "quota" => return Err(table.error(
            "strategy",
            "a gRPC quota needs its message's type; add it in code with `QuotaCacheLayer::grpc`",
        )),
        "negative" => NegativeCacheLayer::grpc(methods, audience).shared,
        _ => CacheLayer::grpc(methods, audience, policy(strategy)).shared,
    };
    if let Some(key) = PATH_KEYS.iter().find(|key| table.has(key)) {
        return Err(table.error(key, format!("`{key}` is for paths; remove it")));
    }
    let mut layer = common(CacheLayer::new(spec.spec.clone()), table)?;
    if let Some(tags) = table.words("tags")? {
        if let Some(tag) = tags.iter().find(|tag| tag.text.contains('{')) {
            return Err(tag.error(
                "a gRPC method has no path parameters; tag by its message in code with `.tags(..)`",
            ));
        }
        let tags: Vec<String> = tags.iter().map(|tag| tag.text.into()).collect();
        layer = layer.change(|spec| {
            spec.protocol.tagger = Some(std::sync::Arc::new(move |_| Some(tags.clone())))
        });
    }
    Ok(route.cache_grpc(layer))
}

#[cfg(not(feature = "grpc"))]
fn grpc(_: Route, table: &Table<'_>, _: &str, _: Audience) -> Result<Route, FileError> {
    Err(table.error("grpc", "caching gRPC needs the `grpc` feature of cache-tower"))
}

fn common<P: Web>(mut layer: CacheLayer<P>, table: &Table<'_>) -> Result<CacheLayer<P>, FileError> {
    let policy = table
        .tuning()?
        .apply(layer.shared.spec.policy.clone())
        .map_err(|error| table.blame(&error))?;
    layer = layer.policy(|_| policy);
    layer = table.count("max_body")?.into_iter().fold(layer, StrategyLayer::max_body);
    layer = table.duration("max_body_time")?.into_iter().fold(layer, StrategyLayer::max_body_time);
    layer = switch(layer, table, "ignore_cookies", StrategyLayer::ignore_cookies)?;
    switch(layer, table, "allow_authorization", StrategyLayer::allow_authorization)
}

/// Applies an option if the table says `true` for it.
fn switch<L>(layer: L, table: &Table<'_>, key: &str, option: fn(L) -> L) -> Result<L, FileError> {
    Ok(if table.flag(key)? == Some(true) { option(layer) } else { layer })
}

fn audience(
    table: &Table<'_>,
    key: &str,
    audiences: &Audiences,
) -> Result<Option<Audience>, FileError> {
    let one = |word: &Word<'_>| {
        let (kind, name) = word
            .text
            .split_once(':')
            .map_or((word.text, ""), |(kind, name)| (kind.trim(), name.trim()));
        match (kind.to_lowercase().as_str(), audiences.get(word.text)) {
            (_, Some(registered)) => Ok(registered.clone().named(word.text.into())),
            ("public", _) if name.is_empty() => Ok(Audience::Public),
            ("header", _) if http::HeaderName::try_from(name).is_ok() => Ok(Audience::header(name)),
            ("cookie", _) if !name.is_empty() => Ok(Audience::cookie(name)),
            ("header" | "cookie", _) => {
                Err(word.error(format!("this needs a valid name, as in `{kind}:NAME`")))
            }
            _ => {
                let registered = audiences.keys().map(String::as_str);
                let mut error = word.unknown(
                    "audience",
                    &["public", "header:NAME", "cookie:NAME"]
                        .into_iter()
                        .chain(registered)
                        .collect::<Vec<_>>(),
                );
                error.message.push_str(" (`RoutesBuilder::audience` registers other names)");
                Err(error)
            }
        }
    };
    Ok(table
        .words(key)?
        .unwrap_or_default()
        .iter()
        .map(one)
        .collect::<Result<Vec<_>, _>>()?
        .into_iter()
        .reduce(Audience::and))
}

fn limit(table: &Table<'_>, audiences: &Audiences) -> Result<ConcurrencyLimitLayer, FileError> {
    table.only(
        &["name", "max", "rate", "queue", "max_queue", "key", "max_hold", "lease", "fallback"],
        false,
    )?;
    let (max, rate) = (table.count("max")?, table.rate("rate")?);
    let name = table.word("name")?.filter(|_| max.is_some() || rate.is_some()).ok_or_else(|| {
        table.error(
            "",
            "a limit needs a `name`, and a `max` or a `rate`: `limit = { name = \"partner\", max = 3 }`",
        )
    })?;
    if let Some(key) =
        ["max_queue", "max_hold", "lease"].into_iter().find(|key| max.is_none() && table.has(key))
    {
        return Err(
            table.error(key, format!("`{key}` means nothing for a rate; add `max`, or remove it"))
        );
    }
    let mut layer = <ConcurrencyLimitLayer>::new(name.text.into(), max)
        .label(|request| format!("{} {}", request.method, crate::http::original_path(request)));
    if let Some((limit, period)) = rate {
        layer = layer.rate(limit, period);
    }
    if let Some(timeout) = table.duration("queue")? {
        layer = layer.queue(timeout);
    }
    if let Some(per_node) = table.count("fallback")? {
        layer = layer.fallback(per_node);
    }
    if let Some(Audience::Each(identity)) = audience(table, "key", audiences)? {
        layer = layer.key(move |request| {
            identity.of(request).map(|digest| bytes::Bytes::copy_from_slice(&digest))
        });
    }
    let (max_queue, max_hold, lease) =
        (table.count("max_queue")?, table.duration("max_hold")?, table.duration("lease")?);
    let options = move |limiter: &cache_core::Limiter| {
        let limiter = max_queue.map_or(limiter.clone(), |most| limiter.max_queue(most));
        let limiter = max_hold.map_or(limiter.clone(), |longest| limiter.max_hold(longest));
        lease.map_or(limiter.clone(), |lease| limiter.lease(lease))
    };
    for (rule, given) in [(cache_options::MAX_HOLD, max_hold), (cache_options::LIMIT_LEASE, lease)]
    {
        let check = given.map_or(Ok(()), |time| rule.check_duration(time, ""));
        check.map_err(|problem| table.error(rule.name, format!("`{}` {problem}", rule.name)))?;
    }
    Ok(layer.options(options))
}
