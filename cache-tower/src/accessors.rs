//! Tower's usual ways to the inner service.

use cache_core::{Balances, BudgetKey};

use crate::{
    BackendService, BudgetService, CacheService, ConcurrencyLimit, Protocol, RoutesService, Subject,
};

macro_rules! accessors {
    ($([$($generics:tt)*] $service:ty;)*) => {$(
        impl<$($generics)*> $service {
            /// The inner service.
            pub fn get_ref(&self) -> &S {
                &self.inner
            }

            /// The inner service, to change it.
            pub fn get_mut(&mut self) -> &mut S {
                &mut self.inner
            }

            /// Gives the inner service back.
            pub fn into_inner(self) -> S {
                self.inner
            }
        }
    )*};
}

accessors! {
    [S, P: Protocol] CacheService<S, P>;
    [S, P: Subject] ConcurrencyLimit<S, P>;
    [S, K: BudgetKey, B: Balances<K>] BudgetService<S, K, B>;
    [S] RoutesService<S>;
    [S] BackendService<S>;
}
