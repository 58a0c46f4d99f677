//! The protocol's messages, with only the fields that we use. Durations are in nanoseconds.

/// Declares what we send.
macro_rules! outgoing {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, serde::Serialize)]
        #[serde(rename_all = "PascalCase")]
        $item
    )*};
}

/// Declares what we receive. Servers leave out whatever is zero.
macro_rules! incoming {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, serde::Deserialize)]
        #[serde(rename_all = "PascalCase", default)]
        $item
    )*};
}

macro_rules! requests {
    ($($request:ty = $method:literal -> $reply:ty;)*) => {$(
        impl super::Request for $request {
            const METHOD: &'static str = $method;
            type Reply = $reply;
        }
    )*};
}

pub mod acl;
pub mod allocs;
pub mod calls;
pub mod csi;
pub mod node;
pub mod volumes;
pub mod workloads;

pub trait Request: serde::Serialize {
    const METHOD: &'static str;
    type Reply: serde::de::DeserializeOwned;
}

/// A map of which nothing is read.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Empty {}

outgoing! {
    /// Makes a query wait until its index is above `min_query_index`, or the time has passed.
    #[derive(Copy, Default)]
    pub struct Blocking {
        pub min_query_index: u64,
        pub max_query_time: u64,
        /// A follower may answer.
        pub allow_stale: bool,
    }
}
