//! Odd arguments, results and neighbours.

use std::collections::HashSet;
use std::fmt::Display;

use cache_core::{Backend, Secret, cached};
use serde::Serialize;

use super::scoped;
use crate::harness::{Failure, Loaded, Origin};

#[cached]
async fn clashing(
    key: u8,
    cache: u8,
    result: u8,
    miss: u8,
    value: u8,
    part0: u8,
    r#type: u8,
) -> u8 {
    key + cache + result + miss + value + part0 + r#type
}

#[allow(dead_code, non_snake_case)]
mod shadowed {
    type Result<T> = std::result::Result<T, &'static str>;
    struct Option;
    struct Box;
    fn Some() {}
    fn Ok() {}

    #[cache_core::cached(strategy = "refresh", tags = ["n:{n}"])]
    pub async fn checked(n: u8) -> Result<u8> {
        n.checked_add(1).ok_or("overflow")
    }

    /// Not a `Result`, whatever it is called.
    pub mod plain {
        #[derive(Clone, serde::Serialize, serde::Deserialize)]
        pub struct Result<T, E>(pub T, pub E);

        #[cache_core::cached]
        pub async fn pair() -> Result<u8, u8> {
            Result(1, 2)
        }
    }
}

#[derive(Clone, Hash, Serialize)]
struct Point {
    x: u8,
    y: u8,
}

struct State<T>(T);

#[cached(skip(db), tags = ["x:{x}", "a:{a:02}"])]
async fn patterns(
    State(db): State<&Origin>,
    (a, mut b): (u8, u8),
    Point { x, y }: &Point,
    mut text: String,
    _: bool,
) -> String {
    db.clone().load().await.unwrap();
    b += x + y;
    text.push('!');
    format!("{a}{b}{text}")
}

#[cached(strategy = "refresh", key = (id as u64, b), skip(a))]
async fn unwrapped(State(id): State<u32>, (a, mut b): (u8, u8)) -> u32 {
    b += a;
    id + u32::from(b)
}

struct Request {
    user: u64,
    name: String,
    token: String,
}

#[cached(key = (request.user as u64, request.name as &str, request.name.to_lowercase() as String, Secret(request.token.as_str()) as Secret<&str>), tags = ["user:{request.user}"])]
async fn by_fields(request: Request) -> usize {
    request.name.len()
}

#[cached(key = (name.as_ref() as &str), skip(log))]
async fn anything(name: impl AsRef<str>, log: impl FnOnce()) -> usize {
    log();
    name.as_ref().len()
}

trait Source {
    type Error;

    fn read(&self) -> Result<u8, Self::Error>;
}

impl Source for u8 {
    type Error = ();

    fn read(&self) -> Result<u8, ()> {
        Ok(*self)
    }
}

#[cached(skip(source))]
async fn generic<'a, S: Source, T>(
    source: &'a S,
    id: T,
    other: impl Serialize + std::hash::Hash,
) -> Result<String, S::Error>
where
    T: Serialize + std::hash::Hash + Display + 'a,
{
    Ok(format!("{id}:{}", source.read()?))
}

#[cached]
async fn of_set(ids: HashSet<u32>) -> usize {
    ids.len()
}

#[cached]
async fn boxed_error(text: &str) -> Result<u8, Box<dyn std::error::Error>> {
    if text.is_empty() {
        return Err("empty".into());
    }
    Ok(text.parse()?)
}

#[cached(skip(db))]
async fn nothing(db: &Origin) {
    db.clone().load().await.unwrap();
}

#[tracing::instrument(skip(db))]
#[cached(skip(db))]
async fn traced_outside(db: &Origin, id: u8) -> Loaded {
    db.clone().load().await
}

/// Documented, public in the crate, and conditional.
#[cached(strategy = "refresh", skip(db))]
#[cfg(test)]
#[tracing::instrument(skip(db))]
pub(crate) async fn traced_inside(db: &Origin, id: u8) -> Loaded {
    let _ = id;
    db.clone().load().await
}

#[cached]
#[cfg(not(test))]
async fn absent() -> DoesNotExist {}

macro_rules! generated {
    ($name:ident($arg:ident: $ty:ty), $ttl:expr) => {
        #[cached(ttl = $ttl, tags = ["generated:{id}"])]
        async fn $name($arg: $ty) -> Result<usize, Failure> {
            Ok($arg.len())
        }
    };
}

generated!(first(id: &str), "1s");
generated!(second(id: String), "2s");

scoped! {
    async fn arguments_may_have_any_name() {
        assert_eq!([clashing(1, 1, 1, 1, 1, 1, 1).await, clashing(1, 1, 1, 1, 1, 1, 2).await], [7, 8]);
        clashing_cache().put(1, 1, 1, 1, 1, 1, 1, 0).await.unwrap();
        assert_eq!(clashing(1, 1, 1, 1, 1, 1, 1).await, 0);
    }

    async fn result_is_recognised_by_type() {
        assert_eq!((shadowed::checked(255).await, shadowed::checked(1).await), (Err("overflow"), Ok(2)));
        assert_eq!((shadowed::plain::pair().await.0, shadowed::plain::pair().await.1), (1, 2));
        assert_eq!((shadowed::checked_cache().stats().entries, shadowed::plain::pair_cache().stats().hits), (1, 1));
    }

    async fn arguments_may_be_patterns() {
        let (db, point) = (Origin::new(0), Point { x: 3, y: 4 });
        let call = async || patterns(State(&db), (1, 2), &point, "a".into(), true).await;
        assert_eq!([call().await, call().await], ["19a!"; 2]);
        patterns_cache().invalidate((1, 2), &point, "a").await.unwrap();
        call().await;
        Backend::current().invalidate_tag("a:01").await.unwrap();
        assert_eq!((call().await.as_str(), db.loads()), ("19a!", 3));

        unwrapped_cache().put(1, 2, 100).await.unwrap();
        assert_eq!([unwrapped(State(1), (0, 2)).await, unwrapped(State(1), (1, 3)).await], [100, 5]);
    }

    async fn a_key_part_may_be_an_expression() {
        let request = || Request { user: 7, name: "Ada".into(), token: "t".into() };
        by_fields_cache().put(7, "Ada", "ada", Secret("t"), 0).await.unwrap();
        assert_eq!(by_fields(request()).await, 0);
        Backend::current().invalidate_tag("user:7").await.unwrap();
        assert_eq!(by_fields(request()).await, 3);
    }

    async fn generic_arguments_are_keyed_or_skipped() {
        assert_eq!((anything("ab", || ()).await, anything(String::from("ab"), || panic!("a hit")).await), (2, 2));
        assert_eq!([generic(&1, 5, ()).await, generic(&2, 5_u64, ()).await, generic(&3, "5", ()).await], ["5:1", "5:1", "5:3"].map(|text| Ok(text.into())));
        generic_cache().invalidate(5, ()).await.unwrap();
        assert_eq!(generic(&4, 5, ()).await, Ok("5:4".into()));
    }

    async fn a_hash_set_argument_hits() {
        for _ in 0..5 {
            assert_eq!(of_set((0..50).collect()).await, 50);
        }
        assert_eq!(of_set_cache().stats().loads, 1);
    }

    async fn the_future_is_send_even_if_the_error_is_not() {
        fn send<T: Send>(value: T) -> T {
            value
        }

        assert_eq!(send(boxed_error("7")).await.unwrap(), 7);
        assert_eq!(boxed_error("").await.unwrap_err().to_string(), "empty");
    }

    async fn it_stacks_with_instrument_and_may_return_nothing() {
        let db = Origin::new(1);
        for _ in 0..2 {
            nothing(&db).await;
            assert_eq!((traced_outside(&db, 1).await, traced_inside(&db, 1).await), (Ok(1), Ok(1)));
        }
        traced_outside_cache().invalidate(1).await.unwrap();
        traced_inside_cache().invalidate(1).await.unwrap();
        assert_eq!((traced_outside(&db, 1).await, traced_inside(&db, 1).await, db.loads()), (Ok(1), Ok(1), 5));
    }

    async fn it_works_inside_macro_rules() {
        first_cache().put("a", 9).await.unwrap();
        assert_eq!((first("a").await, second("a".into()).await), (Ok(9), Ok(1)));
    }
}
