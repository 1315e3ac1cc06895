//! The schema that holds one feed's objects, and the filling in of the `.sql` files.

use postgres_protocol::escape::escape_literal;

use super::tables::Tables;

/// A statement that changes more rows than this invalidates its table's patterns.
const MAX_ROWS: usize = 10_000;

/// So does an outbox that holds more tags than this.
pub(super) const MAX_TAGS: usize = 100_000;

/// The longest name that is used as it is. PostgreSQL cuts identifiers at 63 bytes.
const MAX_NAME: usize = 40;

#[derive(Clone)]
pub(super) struct Schema {
    /// It needs no quotes. It is also the name of the channel that wakes the feed.
    pub(super) name: String,
    /// The key of the advisory lock that a sleeping feed holds. The next is for `install`.
    pub(super) lock: u64,
}

impl Schema {
    pub(super) fn of_feed(feed: &str) -> Self {
        let digest = blake3::hash(format!("cache feed {feed}").as_bytes());
        let plain = |letter: char| match letter {
            'a'..='z' | 'A'..='Z' | '0'..='9' => letter.to_ascii_lowercase(),
            _ => '_',
        };
        let mut name: String = feed.chars().take(MAX_NAME).map(plain).collect();
        if name != feed {
            name = format!("{name}_{}", &digest.to_hex()[..8]);
        }
        let lock = digest.as_bytes()[..7].iter().fold(0, |key, byte| key << 8 | u64::from(*byte));
        Self { name: format!("cache_feed_{name}"), lock }
    }

    pub(super) fn install(&self, tables: &Tables) -> String {
        // The list stands inside dollar quotes, which a dollar sign in it could end.
        let tables = tables.to_json().replace('$', "\\u0024");
        self.fill(include_str!("sql/install.sql"), &[("tables", &tables)])
    }

    pub(super) fn uninstall(&self) -> String {
        format!("drop schema if exists {} cascade;\n", self.name)
    }

    /// Replaces each `{{name}}`. One of `values` becomes a quoted string, and is not looked at again.
    pub(super) fn fill(&self, template: &str, values: &[(&str, &str)]) -> String {
        let (mut sql, mut rest) = (String::new(), template);
        while let Some((before, open)) = rest.split_once("{{")
            && let Some((name, after)) = open.split_once("}}")
        {
            sql += before;
            sql += &match name {
                "schema" => self.name.clone(),
                "lock" => self.lock.to_string(),
                "max_rows" => MAX_ROWS.to_string(),
                "max_tags" => MAX_TAGS.to_string(),
                "trigger" => self.fill(include_str!("sql/trigger.sql"), &[]),
                _ => match values.iter().find(|(known, _)| *known == name) {
                    Some((_, value)) => escape_literal(value),
                    None => unreachable!("a statement has no value for `{name}`"),
                },
            };
            rest = after;
        }
        sql + rest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_gives_a_plain_schema_of_its_own() {
        assert_eq!(Schema::of_feed("shop").name, "cache_feed_shop");
        let (long, longer) = ("é".repeat(70), "é".repeat(71));
        let feeds = ["my_app", "my-app", "My-App", "", "\"; --", &long, &longer];
        let names = std::collections::HashSet::from(feeds.map(|feed| Schema::of_feed(feed).name));
        assert_eq!(names.len(), feeds.len());
        for name in names {
            assert!(name.len() < 64);
            assert!(name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')));
        }
    }
}
