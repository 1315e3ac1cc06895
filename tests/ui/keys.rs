use std::collections::HashMap;

use cache_core::cached;

#[cached(skip(pol))]
async fn unknown_argument(pool: u8) -> u8 {
    pool
}

#[cached(key = id)]
async fn forgotten_argument(id: u8, page: u8) -> u8 {
    id + page
}

#[cached(key = id, skip(id))]
async fn keyed_and_skipped(id: u8) -> u8 {
    id
}

#[cached(key = name.len())]
async fn part_without_a_type(name: &str) -> usize {
    name.len()
}

#[cached(tags = ["user:{ids}"])]
async fn unknown_tag_part(id: u8) -> u8 {
    id
}

#[cached(skip(org), tags = ["org:{org}"])]
async fn tag_outside_the_key(id: u8, org: u8) -> u8 {
    id + org
}

#[cached(strategy = "preload")]
async fn preload_with_a_key(id: u8) -> u8 {
    id
}

#[cached(batch = id)]
async fn batch_of_one(id: u8) -> HashMap<u8, u8> {
    HashMap::from([(id, id)])
}

#[cached]
async fn unnamed_generic<T>(_: T) {}

#[cached]
async fn phantom<T>(id: std::marker::PhantomData<T>) {
    let _ = id;
}

fn main() {}
