//! A small pool of SQLite connections, which counts queries by name.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use rusqlite::types::FromSql;
use rusqlite::{Connection, Params, Row};

use crate::repository::Result;

pub const USERS: u32 = 1_000_000;
pub const PRODUCTS: u32 = 2000;
const CONNECTIONS: usize = 4;

#[derive(Clone)]
pub struct Db {
    pool: Arc<[Mutex<Connection>]>,
    queries: Arc<Mutex<HashMap<&'static str, u64>>>,
}

impl Db {
    /// Opens the file, and fills it if it is new. The copies of the shop in a fleet share one.
    pub fn open(path: &Path, users: u32) -> Result<Self> {
        let mut pool = (0..CONNECTIONS)
            .map(|_| Connection::open(path))
            .collect::<rusqlite::Result<Vec<_>>>()?;
        for connection in &pool {
            connection.busy_timeout(std::time::Duration::from_secs(30))?;
            connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")?;
        }
        let tx = pool[0].transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?;
        if !tx.table_exists(None, "users")? {
            let rows = include_str!("rows.sql");
            tx.execute_batch(
                &rows
                    .replace(":users", &users.to_string())
                    .replace(":products", &PRODUCTS.to_string()),
            )?;
        }
        tx.commit()?;
        Ok(Self { pool: pool.into_iter().map(Mutex::new).collect(), queries: Arc::default() })
    }

    /// How often the query of this name has run.
    pub fn queries(&self, name: &str) -> u64 {
        self.queries.lock().unwrap().get(name).copied().unwrap_or(0)
    }

    pub async fn run<T: Send + 'static>(
        &self,
        name: &'static str,
        query: impl FnOnce(&mut Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        *self.queries.lock().unwrap().entry(name).or_default() += 1;
        let pool = self.pool.clone();
        tokio::task::spawn_blocking(move || {
            let idle = pool.iter().find_map(|connection| connection.try_lock().ok());
            query(&mut idle.unwrap_or_else(|| pool[fastrand::usize(..CONNECTIONS)].lock().unwrap()))
        })
        .await?
    }

    pub async fn write(&self, sql: &'static str, params: impl Arguments) -> Result<()> {
        self.run("write", move |connection| Ok(connection.execute(sql, params).map(drop)?)).await
    }

    pub async fn rows<T: Tuple>(
        &self,
        name: &'static str,
        sql: &'static str,
        params: impl Arguments,
    ) -> Result<Vec<T>> {
        self.run(name, move |connection| {
            let mut statement = connection.prepare_cached(sql)?;
            Ok(statement
                .query_map(params, |row| row.try_into())?
                .collect::<rusqlite::Result<_>>()?)
        })
        .await
    }

    pub async fn row<T: Tuple>(
        &self,
        name: &'static str,
        sql: &'static str,
        params: impl Arguments,
    ) -> Result<Option<T>> {
        Ok(self.rows(name, sql, params).await?.pop())
    }

    pub async fn values<T: FromSql + Send + 'static>(
        &self,
        name: &'static str,
        sql: &'static str,
        params: impl Arguments,
    ) -> Result<Vec<T>> {
        Ok(self.rows(name, sql, params).await?.into_iter().map(|(value,)| value).collect())
    }

    pub async fn value<T: FromSql + Send + 'static>(
        &self,
        name: &'static str,
        sql: &'static str,
        params: impl Arguments,
    ) -> Result<Option<T>> {
        Ok(self.values(name, sql, params).await?.pop())
    }
}

pub trait Arguments: Params + Send + 'static {}
impl<P: Params + Send + 'static> Arguments for P {}

pub trait Tuple: for<'a> TryFrom<&'a Row<'a>, Error = rusqlite::Error> + Send + 'static {}
impl<T: for<'a> TryFrom<&'a Row<'a>, Error = rusqlite::Error> + Send + 'static> Tuple for T {}
