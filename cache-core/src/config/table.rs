//! Typed access to a TOML table, with errors that name the file, the line and the fix.

use std::ops::Range;
use std::time::Duration;

use cache_options::{Kind, Rule};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Document, FileError};
use crate::ConfigError;
use crate::policy::{Given, Tuning, check_duration};

/// A table in a config file.
#[derive(Clone, Debug)]
pub struct Table<'a> {
    pub(super) document: &'a Document,
    pub(super) entries: &'a DeTable<'a>,
    pub(super) span: Range<usize>,
}

/// A string in a config file, without spaces around it.
#[derive(Clone, Debug)]
pub struct Word<'a> {
    /// The string.
    pub text: &'a str,
    document: &'a Document,
    at: usize,
}

impl Word<'_> {
    /// An error on this string's line.
    pub fn error(&self, message: impl Into<String>) -> FileError {
        self.document.error_at(self.at, message)
    }

    /// An error that says it is none of `known`, and suggests the nearest.
    pub fn unknown(&self, kind: &str, known: &[&str]) -> FileError {
        let likeness = |name: &&&str| strsim::jaro_winkler(&self.text.to_lowercase(), name);
        let help = match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
            Some(name) if likeness(&name) > 0.75 => format!("did you mean `{name}`?"),
            _ => format!("expected one of `{}`", known.join("`, `")),
        };
        self.error(format!("unknown {kind} `{}`; {help}", self.text))
    }
}

impl<'a> Table<'a> {
    /// An error on the line of `key`, or of the table if it has no such key.
    pub fn error(&self, key: &str, message: impl Into<String>) -> FileError {
        self.document.error_at(
            self.entries.get(key).map_or(self.span.start, |value| value.span().start),
            message,
        )
    }

    /// `error`, on the line of the option that it is about.
    pub fn blame(&self, error: &ConfigError) -> FileError {
        let key = if let ConfigError::Invalid { option, .. } = error { option } else { "" };
        self.error(key, error.to_string())
    }

    /// Whether the table has this key.
    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// A text that is the same for two tables with the same keys and values, wherever they stand.
    pub fn contents(&self) -> String {
        let describe =
            |(key, value): (&Spanned<_>, &'a Spanned<DeValue<'a>>)| match self.table_of(value) {
                Some(table) => format!("{:?} = {{{}}}\n", key.get_ref(), table.contents()),
                None => format!("{:?} = {}\n", key.get_ref(), &self.document.text[value.span()]),
            };
        self.entries.iter().map(describe).collect()
    }

    /// Its keys.
    pub fn keys(&self) -> impl Iterator<Item = Word<'a>> {
        self.entries.keys().map(|key| Word {
            text: key.get_ref(),
            document: self.document,
            at: key.span().start,
        })
    }

    /// Refuses any key that is not in `known`, or an option of a policy if `with_tuning`.
    pub fn only(&self, known: &[&str], with_tuning: bool) -> Result<(), FileError> {
        let rules = cache_options::CACHE.iter().filter(|rule| rule.kind != Kind::Closure);
        let options = rules.map(|rule| rule.name).chain(["enabled"]).filter(|_| with_tuning);
        let known: Vec<&str> = known.iter().copied().chain(options).collect();
        self.keys()
            .find(|key| !known.contains(&key.text))
            .map_or(Ok(()), |key| Err(key.unknown("key", &known)))
    }

    fn get<T>(
        &self,
        key: &str,
        expected: &str,
        read: impl FnOnce(&'a Spanned<DeValue<'a>>) -> Option<T>,
    ) -> Result<Option<T>, FileError> {
        self.entries
            .get(key)
            .map(|value| {
                read(value).ok_or_else(|| self.error(key, format!("`{key}` must be {expected}")))
            })
            .transpose()
    }

    fn word_of(&self, value: &'a Spanned<DeValue<'a>>) -> Option<Word<'a>> {
        Some(Word {
            text: value.get_ref().as_str()?.trim(),
            document: self.document,
            at: value.span().start,
        })
    }

    fn table_of(&self, value: &'a Spanned<DeValue<'a>>) -> Option<Self> {
        Some(Self {
            document: self.document,
            entries: value.get_ref().as_table()?,
            span: value.span(),
        })
    }

    /// A string.
    pub fn word(&self, key: &str) -> Result<Option<Word<'a>>, FileError> {
        self.get(key, "a string in quotes", |value| self.word_of(value))
    }

    /// A list of strings, or one string.
    pub fn words(&self, key: &str) -> Result<Option<Vec<Word<'a>>>, FileError> {
        self.get(key, "a string in quotes, or a list of them", |value| {
            match value.get_ref().as_array() {
                Some(list) => list.iter().map(|item| self.word_of(item)).collect(),
                None => Some(vec![self.word_of(value)?]),
            }
        })
    }

    /// A table.
    pub fn table(&self, key: &str) -> Result<Option<Self>, FileError> {
        self.get(key, &format!("a table, such as `{key} = {{ .. }}`"), |value| self.table_of(value))
    }

    /// A list of tables.
    pub fn tables(&self, key: &str) -> Result<Vec<Self>, FileError> {
        let expected = format!("a list of tables; start each one with `[[{key}]]`");
        let tables = self.get(key, &expected, |value| {
            value.get_ref().as_array()?.iter().map(|item| self.table_of(item)).collect()
        });
        Ok(tables?.unwrap_or_default())
    }

    /// `true` or `false`.
    pub fn flag(&self, key: &str) -> Result<Option<bool>, FileError> {
        self.get(key, "`true` or `false`, without quotes", |value| value.get_ref().as_bool())
    }

    /// A whole number that fits `N`.
    pub fn count<N: TryFrom<u64>>(&self, key: &str) -> Result<Option<N>, FileError> {
        let expected = format!(
            "a whole number from 0 to {}, without quotes",
            u64::MAX >> (64 - 8 * size_of::<N>().min(8))
        );
        self.get(key, &expected, |value| {
            let integer = value.get_ref().as_integer()?;
            u64::from_str_radix(integer.as_str(), integer.radix()).ok()?.try_into().ok()
        })
    }

    fn number(&self, key: &str) -> Result<Option<f64>, FileError> {
        self.get(key, "a number such as `0.1`, without quotes", |value| match value.get_ref() {
            DeValue::Integer(integer) if integer.radix() == 10 => integer.as_str().parse().ok(),
            value => value.as_float()?.as_str().parse().ok(),
        })
    }

    /// A duration of up to ten years.
    pub fn duration(&self, key: &'static str) -> Result<Option<Duration>, FileError> {
        // To the parser, "5M" is five months. Anyone who writes that for a cache means minutes.
        let expected = "a duration in quotes with a unit in lower case, such as \"250ms\", \"30s\", \"5m\" or \"1h 30m\"";
        let text = |value: &'a Spanned<DeValue<'a>>| {
            value.get_ref().as_str().filter(|text| !text.contains('M'))
        };
        let duration =
            self.get(key, expected, |value| humantime::parse_duration(text(value)?.trim()).ok())?;
        duration
            .map_or(Ok(()), |duration| {
                check_duration(
                    &Rule { name: key, kind: Kind::Duration(Duration::ZERO), strategies: &[] },
                    duration,
                )
            })
            .map_err(|error| self.blame(&error))?;
        Ok(duration)
    }

    /// A rate such as `"50/s"`.
    pub fn rate(&self, key: &str) -> Result<Option<(u32, Duration)>, FileError> {
        let Some(word) = self.word(key)? else { return Ok(None) };
        cache_options::parse_rate(word.text, |period| humantime::parse_duration(period).ok())
            .map(Some)
            .map_err(|problem| word.error(format!("`{key}` {problem}")))
    }

    /// The options of a policy that the table has.
    pub fn tuning(&self) -> Result<Tuning, FileError> {
        let mut tuning = Tuning::default();
        tuning.0.extend(self.flag("enabled")?.map(|is_on| ("enabled", Given::Flag(is_on))));
        for &Rule { name: option, kind, .. } in cache_options::CACHE {
            let given = match kind {
                Kind::Duration(_) => self.duration(option)?.map(Given::Duration),
                Kind::Count(u64::MAX) => self.count(option)?.map(Given::Count),
                Kind::Count(_) => self.count::<u32>(option)?.map(|n| Given::Count(n.into())),
                Kind::Number => self.number(option)?.map(Given::Number),
                Kind::Closure => None,
            };
            tuning.0.extend(given.map(|given| (option, given)));
        }
        Ok(tuning)
    }
}
