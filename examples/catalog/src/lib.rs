//! The messages, client and server of `catalog.proto`.

#![expect(missing_docs, reason = "generated code")]

tonic::include_proto!("shop");
