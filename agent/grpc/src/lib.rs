//! The gRPC protocols that plugins speak, and a client for them.
//!
//! The messages are written out here, so that building needs no `protoc`. They have only the fields that we use. A
//! field without a `tag` has the number after that of the field before it.

/// Declares messages.
macro_rules! messages {
    ($($item:item)*) => {$(
        #[derive(Clone, PartialEq, prost::Message)]
        $item
    )*};
}

/// Declares a service's methods.
macro_rules! methods {
    ($service:literal: $($constant:ident = $name:literal($request:ty) -> $response:ty;)*) => {$(
        pub const $constant: crate::Method<$request, $response> =
            crate::Method::new(concat!("/", $service, "/", $name), $name);
    )*};
}

mod client;
pub mod csi;
pub mod driver;
pub mod schema;

use std::collections::BTreeMap;
use std::marker::PhantomData;

pub use tonic::Code;

pub use self::client::{Client, Error, Responses};

pub type Pairs = BTreeMap<String, String>;

/// A method that takes `Q` and answers with `R`.
pub struct Method<Q, R> {
    pub path: &'static str,
    pub name: &'static str,
    types: PhantomData<fn(Q) -> R>,
}

impl<Q, R> Method<Q, R> {
    const fn new(path: &'static str, name: &'static str) -> Self {
        Self { path, name, types: PhantomData }
    }
}

messages! {
    /// Protobuf's timestamp, and also its duration.
    #[derive(Copy)]
    pub struct Time {
        #[prost(int64)]
        pub seconds: i64,
        #[prost(int32)]
        pub nanos: i32,
    }
}

impl From<std::time::Duration> for Time {
    fn from(duration: std::time::Duration) -> Self {
        Self { seconds: duration.as_secs().cast_signed(), nanos: duration.subsec_nanos().cast_signed() }
    }
}
