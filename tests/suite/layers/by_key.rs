//! The layers on services that are not HTTP, and tower's contract.

use cache_core::LimitError;
use cache_tower::{ConcurrencyLimitLayer, NegativeCacheLayer, QuotaCacheLayer};
use tower::util::BoxCloneService;
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt};

use super::*;

/// Both of these panic if they are called without being ready.
fn narrow<R: Send + 'static, T: Send + 'static>(
    origin: &Origin,
    respond: fn(u64) -> T,
) -> BoxCloneService<R, T, BoxError> {
    let origin = origin.clone();
    let service = ServiceBuilder::new().buffer(1).concurrency_limit(1).service_fn(move |_: R| {
        let load = origin.clone().load();
        async move { Ok::<_, BoxError>(respond(load.await.unwrap())) }
    });
    BoxCloneService::new(service)
}

/// A miss, hits while the inner service is full, and a miss that waits for it.
async fn assert_hits_need_no_capacity<S, R>(origin: &Origin, service: S, request: fn(u64) -> R)
where
    S: Service<R, Error = BoxError, Response: Send, Future: Send> + Clone + Send + 'static,
    R: Send + 'static,
{
    let call = |key| tokio::spawn(service.clone().oneshot(request(key)));
    call(1).await.unwrap().unwrap();
    // A service that is ready and never called must hold nothing either.
    let _idle = promptly(service.clone().ready_oneshot()).await.unwrap();
    origin.hold(1);
    let misses = [call(2), call(3), call(4)];
    origin.reaches(2).await;
    assert!(promptly(all((0..10).map(|_| call(1)))).await.iter().all(Result::is_ok));
    origin.release();
    assert!(promptly(all(misses)).await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn hits_hold_no_inner_capacity() {
    let key = |n: &u64| Some(*n);
    for policy in [Policy::ttl(MINUTE), Policy::lock(MINUTE), Policy::refresh(ms(1), MINUTE)] {
        let (origin, layer) = (Origin::new(500), CacheLayer::by_key("rows", key, policy));
        let service = layer.backend(Backend::memory()).layer(narrow(&origin, |n| n));
        assert_hits_need_no_capacity(&origin, service, |n| n).await;
    }
    let (origin, layer) = (Origin::new(500), QuotaCacheLayer::by_key("rows", key, |n: &u64| *n));
    assert_hits_need_no_capacity(
        &origin,
        layer.backend(Backend::memory()).layer(narrow(&origin, |n| n)),
        |n| n,
    )
    .await;
    let (origin, layer) =
        (Origin::new(0), NegativeCacheLayer::by_key("rows", key, |n: &u64| *n == 0));
    assert_hits_need_no_capacity(
        &origin,
        layer.backend(Backend::memory()).layer(narrow(&origin, |n| n)),
        |n| n,
    )
    .await;

    let origin = Origin::new(1);
    let limit = ConcurrencyLimitLayer::http("rows", 10).backend(Backend::memory());
    let service = (public(), limit).layer(narrow(&origin, |_| Response::new(Body::empty())));
    assert_hits_need_no_capacity(&origin, service, |n| {
        Request::get(format!("/{n}")).body(Body::empty()).unwrap()
    })
    .await;
}

#[tokio::test]
async fn a_background_refresh_readies_the_inner_service() {
    let (origin, policy) = (Origin::new(1), Policy::refresh(ms(1), MINUTE));
    let layer = CacheLayer::by_key("rows", |n: &u64| Some(*n), policy).backend(Backend::memory());
    let service = layer.layer(narrow(&origin, |n| n));
    service.clone().oneshot(1).await.unwrap();
    origin.set(2);
    eventually(async || service.clone().oneshot(1).await.unwrap() == 2).await;
}

on_both! {
    async fn the_error_type_stays_and_keys_and_tags_invalidate(fleet) {
        let (origin, node) = (Origin::new(1), fleet.node().await);
        let layer = CacheLayer::by_key("rows", |n: &u64| (*n > 0).then_some(*n), Policy::ttl(MINUTE))
            .tags(|n| [format!("row:{n}")])
            .backend(node.clone());
        let db = origin.clone();
        let service = layer.layer(tower::service_fn(move |_: u64| db.clone().load()));
        let call = async |n| -> Loaded { service.clone().oneshot(n).await };
        origin.fail(true);
        assert_eq!(call(1).await, Err(Failure::Origin));
        origin.fail(false);
        assert_eq!(call(1).await, Ok(1));
        origin.set(2);
        assert_eq!((call(1).await, call(0).await), (Ok(1), Ok(2)));
        layer.handle().invalidate(&1).await.unwrap();
        assert_eq!(call(1).await, Ok(2));
        origin.set(3);
        node.invalidate_tag("row:1").await.unwrap();
        assert_eq!(call(1).await, Ok(3));
    }

    async fn a_timeout_and_a_full_limit_are_the_services_own_errors(fleet) {
        let (origin, node) = (Origin::new(1), fleet.node().await);
        let lock = CacheLayer::by_key("rows", |n: &u64| Some(*n), Policy::lock(MINUTE).wait(ms(20))).time_out();
        let limit = ConcurrencyLimitLayer::by_key("rows", 1);
        let service = (lock.backend(node.clone()), limit.backend(node)).layer(narrow(&origin, |n| n));
        origin.hold(1);
        let first = tokio::spawn(service.clone().oneshot(1));
        origin.reaches(1).await;
        assert!(service.clone().oneshot(1).await.unwrap_err().is::<cache_core::WaitTimeout>());
        assert!(matches!(service.clone().oneshot(2).await.unwrap_err().downcast_ref(), Some(LimitError::Full)));
        origin.release();
        assert_eq!(first.await.unwrap().unwrap(), 1);
    }
}
