//! One connection for requests: to a server, or to all of a Cluster.

use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{MultipleNodeRoutingInfo, RoutingInfo};
use redis::{Cmd, ErrorKind, FromRedisValue, RedisResult, ServerErrorKind, Value};

use super::Request;
use super::error::classify;
use crate::RedisError;

#[derive(Clone)]
pub(crate) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub(crate) async fn send<T: FromRedisValue>(
        &mut self,
        request: &Request,
    ) -> Result<T, RedisError> {
        let mut reply = match self.command(&request.cmd).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                Box::pin(self.command(&request.with_source())).await
            }
            reply => reply,
        };
        if let Ok(Value::Array(fields)) = &mut reply
            && matches!(fields.first(), Some(Value::SimpleString(mark)) if mark == "UNSENT")
        {
            let fields = std::mem::take(fields);
            reply = Box::pin(self.publish_unsent(fields)).await;
        }
        T::from_redis_value(reply.map_err(classify)?)
            .map_err(|_| RedisError::Refused("the reply has an unexpected form".into()))
    }

    /// Sends the notices that a script was not allowed to, as `announce.lua` describes.
    async fn publish_unsent(&mut self, fields: Vec<Value>) -> RedisResult<Value> {
        type Unsent = (String, Value, Vec<(Vec<u8>, Vec<u8>)>);
        let (_, reply, notices) = Unsent::from_redis_value(Value::Array(fields))?;
        for notice in notices {
            self.command(redis::cmd("PUBLISH").arg(notice)).await?;
        }
        Ok(reply)
    }

    /// Publishes through every master, and says how many there are.
    pub(crate) async fn broadcast(
        &mut self,
        channel: &str,
        message: &[u8],
    ) -> Result<usize, RedisError> {
        let mut publish = redis::cmd("PUBLISH");
        publish.arg(channel).arg(message);
        let replies = match self {
            Self::Single(_) => self.command(&publish).await,
            Self::Cluster(cluster) => {
                let everywhere =
                    RoutingInfo::MultiNode((MultipleNodeRoutingInfo::AllMasters, None));
                cluster.route_command(publish, everywhere).await.and_then(Value::extract_error)
            }
        };
        Ok(replies.map_err(classify)?.as_map_iter().map_or(1, Iterator::count))
    }

    pub(super) async fn command(&mut self, cmd: &Cmd) -> RedisResult<Value> {
        let reply = match self {
            Self::Single(single) => single.send_packed_command(cmd).await?,
            Self::Cluster(cluster) => cluster.req_packed_command(cmd).await?,
        };
        match reply {
            error @ Value::ServerError(_) => error.extract_error(),
            reply => Ok(reply),
        }
    }
}
