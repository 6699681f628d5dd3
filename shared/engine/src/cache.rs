//! The one cache. It forgets what was used least recently, so a long-lived process stays small.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::{Mutex, MutexGuard, PoisonError};

use lru::LruCache;

/// Every value can be read again, so more tenants or peers than this only cost reads.
const ENTRIES: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

pub(crate) struct Cache<K, V>(Mutex<LruCache<K, V>>);

impl<K: Hash + Eq, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(ENTRIES)))
    }
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub(crate) fn get(&self, key: &K) -> Option<V> {
        self.lock().get(key).cloned()
    }

    /// Changes the key's value, or its default, while no one else can.
    pub(crate) fn change<T>(&self, key: K, change: impl FnOnce(&mut V) -> T) -> T
    where
        V: Default,
    {
        change(self.lock().get_or_insert_mut(key, V::default))
    }

    pub(crate) fn insert(&self, key: K, value: V) {
        self.lock().put(key, value);
    }

    pub(crate) fn remove(&self, key: &K) {
        self.lock().pop(key);
    }

    fn lock(&self) -> MutexGuard<'_, LruCache<K, V>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[test]
fn a_full_cache_forgets_what_was_used_least_recently() {
    let cache = Cache::default();
    for key in 0..3 * ENTRIES.get() {
        cache.insert(key, key);
        cache.get(&0);
    }
    assert_eq!(cache.lock().len(), ENTRIES.get());
    assert_eq!((cache.get(&0), cache.get(&1)), (Some(0), None));
}
